"""Stands between a checkpoint's files and the model, for what vLLM's own loading would miss or mistake."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.model_loader.weight_utils import default_weight_loader

from ..checkpoints.checkpoint import BESIDE_ANY_WEIGHT, CACHE_SCALES
from ..checkpoints.dequantize import dequantize
from ..checkpoints.gptq_version import VersionCheck
from ..checkpoints.names import EXPERT, Kind, split_name
from ..checkpoints.scheme import Delegated, Scheme, check_finite, is_wide_float
from ..compat.internals import types_uncompared
from ..errors import NAME, damaged
from ..planning.layers import ROUTING_BIAS, Key, expert_parameters
from ..planning.plan import Plan
from ..planning.validate import cannot_take, check_has_place
from .experts import load_piece

Tensors = Iterable[tuple[str, Tensor]]
# Any other float tensor may hold infinities, as a mask does, but no NaN. A cache's scales are often unset.
_CHECKED = {"weight", "bias", "e_score_correction_bias", "weight_scale", "weight_scale_inv", "input_scale"}


class Stream:
    """All that one model loads. A weight update comes in many calls, which may part a module's tensors."""

    def __init__(self, plan: Plan, layers: Mapping[Key, nn.Module], dtype: torch.dtype) -> None:
        self.plan, self.layers, self.dtype = plan, layers, dtype
        self.waiting: dict[str, dict[str, Tensor]] = defaultdict(dict)  # of modules that vLLM gets as floats
        self.version = VersionCheck()
        self.loading: tuple[str, torch.dtype, torch.Size] | None = None
        self.expert_infix = ""  # what the model expects between an expert's projection and its tensor
        self.filled: set[nn.Parameter] = set()  # past the model's loader

    def load(self, model: Any, tensors: Tensors, *args: Any, **kwargs: Any) -> Any:
        """Run the `load_weights` of the model's class."""
        self.loading = None
        try:
            with types_uncompared(self._is_staged):
                return type(model).load_weights(model, self._for_model(tensors), *args, **kwargs)
        except (AssertionError, AttributeError, KeyError, RuntimeError) as error:
            if self.loading is None or isinstance(error, torch.OutOfMemoryError):
                raise
            raise cannot_take(*self.loading, error) from error

    def _is_staged(self) -> bool:
        """Whether the tensor that is loading goes to a layer of ours, which decodes it."""
        place = self.loading and self.plan.parts.get(split_name(self.loading[0])[0])
        return isinstance(self.plan.layers[place[0]].scheme, Scheme) if place else False

    def check_nothing_waits(self) -> None:
        """At the end of a load: no module has come in part, and the values bear out GPTQ's version."""
        for module, tensors in self.waiting.items():
            raise ValueError(
                f"{NAME}: of {module} there came only {', '.join(tensors)}. Send all its tensors."
            )
        version, self.version = self.version, VersionCheck()
        version.conclude()

    def forget(self) -> None:
        """What a load that broke off has brought."""
        self.waiting.clear()
        self.version = VersionCheck()

    def _for_model(self, tensors: Tensors) -> Iterator[tuple[str, Tensor]]:
        stacks = self.plan.checkpoint.stacks
        for name, tensor in tensors:
            module, leaf = split_name(name)
            if module in self.plan.read_by_us:
                self._feed_directly(module, leaf, tensor)
                continue
            _check_values(name, tensor, quantized=self.plan.checkpoint.format is not None)
            if leaf == ROUTING_BIAS and module in self.plan.families:
                self._load_routing_bias(self.layers[self.plan.families[module]], tensor)
            if module in stacks.modules and module not in self.plan.left_whole:
                for piece, part in stacks.pieces(module, leaf, tensor):
                    self._feed_directly(piece, leaf, part)
            elif ready := self._translated(module, leaf, tensor):
                if module in self.plan.dequantized and ready[1].ndim == 3:
                    name = self.plan.checkpoint.float_name(module)
                elif ready[0] != leaf:
                    name = f"{module}.{ready[0]}"
                self.loading = name, ready[1].dtype, ready[1].shape
                yield _with_infix(name, self.expert_infix), ready[1]
                self.loading = None

    def _load_routing_bias(self, layer: Any, tensor: Tensor) -> None:
        if (bias := layer.e_score_correction_bias) is not None:
            self.loading = f"{layer.layer_name}.{ROUTING_BIAS}", tensor.dtype, tensor.shape
            getattr(bias, "weight_loader", default_weight_loader)(bias, tensor)
            self.filled.add(bias)

    def _feed_directly(self, piece: str, leaf: str, tensor: Tensor) -> None:
        """Past the model's loader, which may know only other names. A module with no place is not served."""
        if (place := self.plan.parts.get(piece)) and (ready := self._translated(piece, leaf, tensor)):
            key, ((number, shard),) = place[0], place[1].slots
            self.filled.update(expert_parameters(self.layers[key]) if piece in self.plan.dequantized else ())
            load_piece(self.layers[key], number, shard, *ready)

    def _translated(self, module: str, leaf: str, tensor: Tensor) -> tuple[str, Tensor] | None:
        """What the layer gets for a tensor, if anything yet."""
        plan, checkpoint = self.plan, self.plan.checkpoint
        info = plan.layers[plan.parts[module][0]].info if module in plan.parts else None
        if (expert := EXPERT.fullmatch(module)) and expert["number"] and expert["layer"] in plan.families:
            info = plan.layers[plan.families[expert["layer"]]].info
            check_has_place(info, module, [(int(expert["number"]), "w2")])  # a trainer's have no headers
        scheme = checkpoint.scheme_of(module) if info or module in checkpoint.modules else None
        self.version.see(scheme, module, leaf, tensor)
        if (
            leaf == "bias"
            and info
            and not info.has_bias
            and (isinstance(scheme, Scheme) or info.kind is Kind.EXPERTS)
        ):
            if tensor.any():  # GPTQ's tools add biases of zero
                raise ValueError(
                    f"{NAME}: the checkpoint has {module}.bias, but the model's config has no such bias"
                )
            return None
        if module not in plan.dequantized or leaf in BESIDE_ANY_WEIGHT:
            # vLLM's own methods refuse an order by the config.
            return None if leaf == "g_idx" and isinstance(scheme, Delegated) else (leaf, tensor)
        self.waiting[module][leaf] = tensor
        if self.waiting[module].keys() < checkpoint.modules[module].keys() - BESIDE_ANY_WEIGHT:
            return None
        return "weight", dequantize(checkpoint, module, self.waiting.pop(module), self.dtype)


def _with_infix(name: str, infix: str) -> str:
    module, _, leaf = name.rpartition(".")
    expert = infix and EXPERT.fullmatch(module)
    return f"{module}.{infix}{leaf}" if expert and expert["number"] else name


def _check_values(name: str, tensor: Tensor, quantized: bool) -> None:
    """Stop at NaN or infinity. Float experts are most of a model, so a rank checks only those it rounds."""
    module, leaf = split_name(name)
    expert = EXPERT.fullmatch(module)
    if leaf in _CHECKED and (quantized or not expert):
        try:
            check_finite(tensor)
        except ValueError as error:
            damaged(f"cannot load {name}: {error}")
    elif leaf not in _CHECKED | CACHE_SCALES and not expert and _has_nan(tensor):
        damaged(f"cannot load {name}: it holds NaN")


def _has_nan(tensor: Tensor) -> bool:
    return is_wide_float(tensor.dtype) and tensor.numel() > 0 and bool(tensor.max().isnan())
