"""The torch.compile pass that joins a MoE op and the norm after it into `next_norm.py`'s op.

It goes by the graph alone. Whatever reads or changes the experts' output first, be it an all-reduce, a
multiplier, a draft's hidden states or the end of a pipeline stage, is a node there, and keeps the two apart.
"""

from collections.abc import Sequence
from operator import getitem
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from vllm.compilation.passes.inductor_pass import InductorPass, get_pass_context
from vllm.config import CompilationMode, VllmConfig
from vllm.platforms import current_platform

from ..kernels.quant_types import BLOCK_FP8_INPUT
from . import next_norm  # noqa: F401  # it registers the op

_OURS, _ATEN = torch.ops.w4a8, torch.ops.aten
_VIEWS = _ATEN.view.default, _ATEN.reshape.default, _ATEN.alias.default


def add_norm_pass(config: VllmConfig) -> None:
    """Before the model is built, which copies these settings. vLLM's compile key covers them."""
    compilation, key = config.compilation_config, current_platform.pass_key
    earlier = compilation.inductor_compile_config.get(key)
    if compilation.mode == CompilationMode.VLLM_COMPILE and not isinstance(earlier, NormPass):
        compilation.inductor_compile_config = {**compilation.inductor_compile_config, key: NormPass(earlier)}


class NormPass(InductorPass):
    """vLLM has room for one custom pass, so this runs the user's first."""

    def __init__(self, users: InductorPass | None) -> None:
        self.users = users

    def __call__(self, graph: fx.Graph) -> None:
        if self.users is not None and self.users.is_applicable_for_range(get_pass_context().compile_range):
            self.users(graph)
        for op in _OURS.quantize_rows.default, _OURS.quantize_blocks.default, _OURS.norm_rows.default:
            for norm in graph.find_nodes(op="call_function", target=op):
                if path := _path_from_experts(norm):
                    _join(graph, norm, path)

    def uuid(self) -> str:
        users = "" if self.users is None else str(self.users.uuid())
        return self.hash_source(self, _path_from_experts, _norm_arguments, _join, repr(_VIEWS), users)


def _path_from_experts(norm: fx.Node) -> list[fx.Node] | None:
    """The nodes from the norm's x back to a MoE op with one output, if each has no other reader."""
    arguments: Any = norm.args
    x, residual, weight, *_ = arguments
    if norm.kwargs or residual is None or weight is None or x in arguments[1:]:
        return None
    path = [x]
    while path[-1].target in _VIEWS:
        path.append(path[-1].args[0])
    if (output := path[-1]).target is not getitem:
        return None
    path.append(moe := output.args[0])
    if moe.target is not _OURS.moe_forward.default or moe.kwargs or len(moe.meta["val"]) != 1:
        return None
    same_shape = statically_known_true(sym_eq(x.meta["val"].shape, output.meta["val"].shape))
    return path if same_shape and all(len(node.users) == 1 for node in path) else None


def _norm_arguments(op: Any, given: Sequence[Any]) -> tuple[Any, ...]:
    """Those of a norm's op, as the joint op takes them."""
    if op is _OURS.norm_rows.default:
        _, *norm, reference = given
        return reference, *norm, None, None, True, None, None
    if op is _OURS.quantize_blocks.default:
        _, *norm, keep_normed, reference = given
        return (
            reference,
            *norm,
            BLOCK_FP8_INPUT.element.dtype,
            None,
            keep_normed,
            None,
            BLOCK_FP8_INPUT.group.k,
        )
    _, *norm, reference, pre_quant_scale = given
    return reference, *norm, pre_quant_scale, None


def _join(graph: fx.Graph, norm: fx.Node, path: list[fx.Node]) -> None:
    """In the norm's place, where the inputs of both exist."""
    moe = path[-1]
    with graph.inserting_before(norm):
        arguments = *moe.args, *_norm_arguments(norm.target, norm.args)
        joint = graph.call_function(_OURS.moe_and_norm.default, arguments)
    # Inductor gives each input the strides that it has here.
    traced = fx.node.map_arg(arguments, lambda node: node.meta["val"])
    joint.meta = {**norm.meta, "val": list(norm.meta["val"]), "eager_input_vals": (traced, {})}
    norm.replace_all_uses_with(joint)
    for node in norm, *path:
        graph.erase_node(node)
