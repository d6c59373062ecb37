"""Finds the norms and linears that may make a layer's input, and the sizes that they give its channels.

It goes by a model's structure and widths. Names only rule candidates out, so an unknown architecture gets too
many, which can cost it speed but not accuracy.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, LayerNorm, RMSNorm
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    LinearBase,
    QKVParallelLinear,
    RowParallelLinear,
)

from .outliers import Outlier, row_sizes, with_bias

Named = dict[str, Any]  # modules by their paths in the model

# The parts of a block that has its norms before attention and the MLP.
_ATTENTION = {"self_attn", "linear_attn", "self_attention", "attention", "attn"}
_MLP = {"mlp", "block_sparse_moe", "shared_mlp", "feed_forward", "ffn", "moe"}
_BEFORE_ATTENTION = re.compile(r"input_layernorm|ln_1|ln_attn|attention_norm|attn_norm")
_BEFORE_MLP = (  # the first that a block has counts
    re.compile(r"pre_(feedforward|ff|mlp|moe)_\w+"),
    re.compile(r"post_attention_layernorm|ln_2|ln_mlp|ffn_norm"),
)
_AFTER = re.compile(r"post_\w+")
# Queries and keys reach only the softmax.
_QUERY_OR_KEY = re.compile(r"(q|k|query|key)(_b)?(_proj|_norm|_layer_?norm|_ln)?|w[qk](_[ab])?")
_LATENT = re.compile(r"(q|kv)_a_\w+")  # MLA's, which reach only their second projections

_PROBES = 64


def is_zero_centered(norm: nn.Module | None) -> bool:
    """Whether it is known to multiply by 1 + weight. Only a CUDA machine imports Qwen3.5's class."""
    return isinstance(norm, GemmaRMSNorm) or type(norm).__name__ == "Qwen3_5RMSNorm"


@dataclass(frozen=True)
class Producers:
    """Of one layer's input."""

    norms: Named
    linears: Named
    width: int  # of the input on this rank
    squared: bool = False  # by the activation between the linears and the layer

    def outlier(self) -> Outlier:
        """The worst that their present weights predict."""
        found = [(name, sizes) for name, norm in self.norms.items() for sizes in _norm_sizes(norm)]
        parts = [
            (name, part)
            for name, linear in self.linears.items()
            for part in _parts(linear)
            if len(part) >= self.width or self.width % len(part) == 0  # query heads share value heads
        ]
        lengths = [len(part) for _, part in parts]
        if lengths in ([self.width] * 2, [2 * self.width]):  # a gate and an up projection
            gate, up = torch.cat([part for _, part in parts]).chunk(2)
            parts = [(parts[-1][0], gate * up)]
        found += [(name, part.square() if self.squared else part) for name, part in parts]
        return max((Outlier.among(sizes, name) for name, sizes in found), default=Outlier())


def producers_of(model: nn.Module, layers: Named) -> dict[str, Producers]:
    """For each of these linears and sets of experts."""
    tree = _Tree(model)
    return {name: tree.producers(name, layer) for name, layer in layers.items()}


def producers_of_head(model: nn.Module, width: int) -> Producers:
    """The norms of this width that are in no block."""
    outside = _Tree(model).norms[None]
    return Producers({name: norm for name, norm in outside.items() if len(norm.weight) == width}, {}, width)


class _Tree:
    """A block is an item of a list of modules that holds a norm, as a decoder layer is."""

    def __init__(self, model: nn.Module) -> None:
        self.modules: Named = dict(model.named_modules())
        self.norms: dict[str | None, Named] = {None: {}}  # by their block, if they have one
        for name, module in self.modules.items():
            if _is_norm(module):
                blocks: list[str | None] = [path for path in _ancestors(name) if self._is_item(path)]
                for block in blocks or [None]:
                    self.norms.setdefault(block, {})[name] = module

    def _is_item(self, path: str) -> bool:
        return bool(path) and isinstance(self.modules[_parent(path)], nn.ModuleList | nn.ModuleDict)

    def producers(self, name: str, layer: Any) -> Producers:
        if isinstance(layer, RoutedExperts):
            return Producers(self._feeding(name, layer.hidden_size), {}, layer.hidden_size)
        width = getattr(layer, "input_size_per_partition", layer.input_size)
        siblings = self._children(_parent(name))
        norms = {} if isinstance(layer, RowParallelLinear) else self._feeding(name, layer.input_size)
        if isinstance(layer, ColumnParallelLinear) or _is_early(name):
            return Producers(norms, {}, width)
        # A norm of each head or of the whole intermediate, or two whose outputs are joined.
        norms |= {
            path: norm
            for path, norm in siblings.items()
            if _is_norm(norm) and layer.input_size % len(norm.weight) == 0 and not _is_early(path)
        }
        squared = any(type(module).__name__ == "ReLUSquaredActivation" for module in siblings.values())
        return Producers(norms, self._linears_before(name), width, squared)

    def _children(self, path: str) -> Named:
        prefix = f"{path}." if path else ""
        return {prefix + name: child for name, child in self.modules[path].named_children()}

    def _linears_before(self, name: str) -> Named:
        """The nearest in its block that do not end an attention or an MLP themselves."""
        for scope in _ancestors(name):
            found = {
                path: module
                for path, module in self.modules[scope].named_modules(prefix=scope)
                if isinstance(module, LinearBase) and not isinstance(module, RowParallelLinear)
                if path != name and not _is_early(path)
            }
            if found or scope in self.norms or not isinstance(self.modules[name], RowParallelLinear):
                break
        return found if scope else {path: linear for path, linear in found.items() if not _parent(path)}

    def _feeding(self, name: str, width: int) -> Named:
        """The norms that may feed a layer that is the first of its attention or its MLP."""

        def within(block: str | None) -> Named:
            fitting = {path: n for path, n in self.norms.get(block, {}).items() if len(n.weight) == width}
            return {
                path: n for path, n in fitting.items() if not _QUERY_OR_KEY.fullmatch(_leaf(path))
            } or fitting

        block = next((path for path in _ancestors(name) if within(path)), None)
        if block is None:
            return within(None)
        norms = within(block)
        if not any(_BEFORE_ATTENTION.fullmatch(_leaf(path)) for path in self.norms[block]):
            stack = list(self._children(_parent(block)))  # its norms may come last, and feed the next block
            return norms | within(stack[place - 1] if (place := stack.index(block)) else None)
        part = name.removeprefix(f"{block}.").partition(".")[0]
        unread = _unread_by(part, [_leaf(path) for path in norms if _parent(path) == block])
        return {path: norm for path, norm in norms.items() if _leaf(path) not in unread}


def _unread_by(part: str, norms: list[str]) -> set[str]:
    """Those of a block's own norms that are known not to feed this part of it."""
    of_mlp = next(filter(None, (set(filter(kind.fullmatch, norms)) for kind in _BEFORE_MLP)), set())
    after = set(filter(_AFTER.fullmatch, norms))
    if part in _ATTENTION:
        return of_mlp | after
    if part in _MLP and of_mlp:
        return (set(filter(_BEFORE_ATTENTION.fullmatch, norms)) | after) - of_mlp
    return set()


def _parent(path: str) -> str:
    return path.rpartition(".")[0]


def _leaf(path: str) -> str:
    return path.rpartition(".")[2]


def _ancestors(path: str) -> Iterator[str]:
    """The nearest first, and the model last."""
    while path:
        yield (path := _parent(path))


def _is_early(path: str) -> bool:
    """In attention: it does not make the output projection's input, nor read another projection's."""
    return any(kind.fullmatch(_leaf(path)) for kind in (_QUERY_OR_KEY, _LATENT))


def _is_norm(module: nn.Module) -> bool:
    """Anything that has a weight for each channel."""
    weight = getattr(module, "weight", None)
    is_vector = isinstance(weight, Tensor) and weight.ndim == 1 and weight.numel() > 1
    return is_vector and not hasattr(module, "quant_method")


def _norm_sizes(norm: Any) -> list[Tensor]:
    """A class that is not known may multiply by its weight, or by one more."""
    plain = isinstance(norm, RMSNorm) or type(norm) in (LayerNorm, nn.LayerNorm, nn.RMSNorm)
    offsets = (1,) if is_zero_centered(norm) else (0,) if plain else (0, 1)
    bias = bias if isinstance(bias := getattr(norm, "bias", None), Tensor) else None
    return [with_bias(norm.weight.float() + offset, bias) for offset in offsets]


def _parts(linear: Any) -> list[Tensor]:
    """The sizes of its outputs on this rank, for each fused projection but queries and keys."""
    if (sizes := _output_sizes(linear)) is None:
        return []
    parts = with_bias(sizes.cpu(), linear.bias).split(linear.output_partition_sizes)
    return [part for part in parts[2 * isinstance(linear, QKVParallelLinear) :] if len(part)]


def _output_sizes(linear: Any) -> Tensor | None:
    """None for what is no matrix, such as a convolution that vLLM keeps in a linear."""
    method, weight = linear.quant_method, getattr(linear, "weight", None)
    if hasattr(method, "row_sizes"):
        return method.row_sizes
    if "w4a8_delegated" in vars(linear) or (weight is not None and not weight.numel()):
        # Only its own method knows the layout. Random inputs of unit variance give each row's length.
        x = torch.randn(_PROBES, linear.input_size, generator=torch.Generator().manual_seed(0), device="cpu")
        y = method.apply(linear, x.to(next(linear.parameters()).device, linear.params_dtype))
        return y.float().square().mean(0).sqrt()
    rows = sum(linear.output_partition_sizes)
    return row_sizes(weight) if weight is not None and weight.shape == (rows, linear.input_size) else None
