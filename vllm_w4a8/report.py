"""What a loaded model runs and what it weighs. From outside the worker: `llm.apply_model(report)`."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase

from . import __version__
from .checkpoints.names import BESIDE_EXPERTS, Kind, needs_floats
from .errors import NAME
from .layers.base import W4A8Method, methods_of
from .layers.float_gemv import linears_on_gemv
from .layers.head import byte_heads, float_heads
from .layers.moe import W4A8MoEMethod
from .model_patches.hoist import Unhoisted, norms_of
from .model_patches.router import hoisted_router
from .model_patches.shared_expert import shared_experts_of
from .planning.layers import kind_of

_HALF = 2  # bytes in a 16-bit float
_NUMBER = re.compile(r"\b\d+\b")  # of a decoder layer, in a module's name


@dataclass(frozen=True)
class Guard:
    """What a layer got because of an outlier channel."""

    layer: str
    remedy: str
    source: str  # the module whose weights predict the channel
    ratio: float  # of that channel's size to the median
    in_scales: bool = False  # there is no such channel: the layer's FP4 scales are too uneven for INT8


@dataclass(frozen=True)
class Report:
    """One rank's share of a model."""

    layers: dict[str, dict[str, int]]  # kind of layer -> what it runs -> how many do
    norms: int  # those before a decoder layer's attention and its MLP or experts
    norms_hoisted: int  # those that quantize for the layers after them
    bytes_held: int  # by the weights in this process; the references hold 4-bit weights as whole bytes
    bytes_packed: int  # on a GPU, with the unquantized weights at 16 bits
    bytes_unquantized: int  # with every weight at 16 bits
    moe_calls: int  # so far; replays of a CUDA graph are not counted
    moe_hand_overs: int  # the calls among them that received the norm's QuantizedActivation
    routers_hoisted: int = 0  # those whose logits come from a norm's op
    shared_experts: int = 0  # those that a MoE layer's runner holds
    shared_fused: int = 0  # those among them that run inside the decode kernels
    shared_calls: int = 0  # the calls in which they did
    why_unfused: tuple[str, ...] = ()
    why_unhoisted: tuple[str, ...] = ()
    outliers: tuple[Guard, ...] = ()
    bytes_to_spare: dict[str, int] = field(default_factory=dict)  # of each step's reads, by an option at 8
    norms_unquantized: int = 0  # those that run in the same kernel, before unquantized layers
    moe_fused_norms: int = 0  # the `moe_calls` in which the experts' sum computed the next layer's norm
    floats_on_gemv: int = 0  # unquantized linears that take our GEMV for a few tokens

    def __str__(self) -> str:
        packed, unquantized = self.bytes_packed / 2**30, self.bytes_unquantized / 2**30
        lines = [f"{NAME} {__version__}"]
        for kind, schemes in self.layers.items():
            lines.append(
                f"{kind}: " + "; ".join(f"{runs}, {count} layers" for runs, count in schemes.items())
            )
        lines += _outlier_lines(self.outliers)
        lines.append(f"weights: {packed:.2f} GiB packed, {unquantized:.2f} GiB at 16 bits")
        spared = self.bytes_to_spare.items()
        lines += [
            f'"{option}": 8 would spare each step {size / 2**30:.2f} GiB of reads' for option, size in spared
        ]
        if self.floats_on_gemv:
            lines.append(f"unquantized linears on our GEMV for a few tokens: {self.floats_on_gemv}")
        if self.shared_experts:
            why = f" ({'; '.join(self.why_unfused)})" if self.why_unfused else ""
            lines.append(
                f"shared experts fused for a few tokens: {self.shared_fused} of {self.shared_experts}{why}"
            )
        if self.routers_hoisted:
            lines.append(f"routers hoisted: {self.routers_hoisted}")
        why = f" ({'; '.join(self.why_unhoisted)})" if self.why_unhoisted else ""
        lines.append(f"norms hoisted: {self.norms_hoisted} of {self.norms}{why}")
        return "\n  ".join(lines)


def _outlier_lines(guards: tuple[Guard, ...]) -> list[str]:
    """One for the layers that differ only in their numbers."""
    alike: dict[tuple[str, str, str, bool], list[Guard]] = {}
    for guard in guards:
        layer, source = (_NUMBER.sub("*", name, count=1) for name in (guard.layer, guard.source))
        alike.setdefault((guard.remedy, layer, source, guard.in_scales), []).append(guard)
    lines = []
    for (remedy, layer, source, in_scales), group in alike.items():
        numbers = ",".join(found[0] for guard in group if (found := _NUMBER.search(guard.layer)))
        layers = layer.replace("*", f"{{{numbers}}}" if len(group) > 1 else numbers)
        worst = max(group, key=lambda guard: guard.ratio)
        cause = "their own rows make" if source == layer else f"{worst.source} makes"
        cause += f" a channel {worst.ratio:,.0f} times the median"
        lines.append(f"{remedy} for {layers}: {'FP4 scales too uneven for INT8' if in_scales else cause}")
    return lines


def report(model: nn.Module) -> Report:
    """Describe a model that vLLM has loaded."""
    layers: dict[Kind, Counter[str]] = {kind: Counter() for kind in Kind}
    for kind, runs in runs_of(model).values():
        layers[kind][runs] += 1
    held = sum(parameter.nbytes for parameter in model.parameters())
    floats = sum(parameter.numel() for parameter in model.parameters())  # the weights left unquantized
    packed = quantized = 0
    for layer in _layers(model).values():
        method, scheme = layer.quant_method, vars(layer).get("w4a8_delegated")
        if isinstance(method, W4A8Method) or scheme:
            own = [p for key, p in layer.named_parameters() if not key.endswith("bias")]
            floats -= sum(parameter.numel() for parameter in own)
            quantized += weight_count(layer)
            packed += scheme.packed_bytes(weight_count(layer)) if scheme else method.packed_bytes
        elif isinstance(layer, LinearBase) and not cast(torch.Tensor, layer.weight).numel():
            # On a CPU, vLLM may empty an unquantized linear's parameter and keep the weight for itself.
            floats += weight_count(layer)
            held += weight_count(layer) * layer.params_dtype.itemsize
    experts = [method for method in methods_of(model) if isinstance(method, W4A8MoEMethod)]
    norms = list(norms_of(model).values())
    shared, heads = shared_experts_of(model), byte_heads(model)
    copies = sum(head.values.nbytes + head.scales.nbytes for head in heads)
    by_kind = {kind.value: dict(schemes) for kind, schemes in layers.items() if schemes}
    return Report(
        layers=by_kind | ({"head": dict(Counter(head.describe() for head in heads))} if heads else {}),
        norms=len(norms),
        norms_hoisted=norms.count(None),
        norms_unquantized=norms.count(Unhoisted.UNQUANTIZED),
        bytes_held=held + copies,
        bytes_packed=packed + copies + floats * _HALF,
        bytes_unquantized=(quantized + floats) * _HALF,
        moe_calls=sum(method.calls for method in experts),
        moe_hand_overs=sum(method.hand_overs for method in experts),
        moe_fused_norms=sum(method.next_norm.calls for method in experts if method.next_norm),
        floats_on_gemv=len(linears_on_gemv(model)),
        routers_hoisted=sum(hoisted_router(module) is not None for module in model.modules()),
        shared_experts=len(shared),
        shared_fused=shared.count(None),
        shared_calls=sum(method.shared.calls for method in experts if method.shared),
        why_unfused=tuple(reason.value for reason in dict.fromkeys(shared) if reason),
        why_unhoisted=tuple(reason.value for reason in dict.fromkeys(norms or [Unhoisted.UNKNOWN]) if reason),
        outliers=tuple(
            Guard(method.info.name, remedy.value, outlier.source, round(outlier.ratio, 1), outlier.in_scales)
            for method in methods_of(model)
            for remedy, outlier in method.remedies.items()
        ),
        bytes_to_spare=_bytes_to_spare(model),
    )


def _bytes_to_spare(model: nn.Module) -> dict[str, int]:
    layers = _layers(model)
    in_floats = (
        layers[name]
        for name, (kind, _) in runs_of(model).items()
        if kind in BESIDE_EXPERTS and not needs_floats(name)
        if not isinstance(layers[name].quant_method, W4A8Method)
        and "w4a8_delegated" not in vars(layers[name])
    )
    found = {
        "attention_bits": sum(map(weight_count, in_floats)),
        "head_bits": sum(
            head.num_embeddings_per_partition * head.embedding_dim for head in float_heads(model)
        ),
    }
    return {option: size for option, size in found.items() if size}


def runs_of(model: nn.Module) -> dict[str, tuple[Kind, str]]:
    """The job of each linear and each set of experts, and what it runs."""
    found = {}
    for name, layer in _layers(model).items():
        method, scheme = layer.quant_method, vars(layer).get("w4a8_delegated")
        name = layer.layer_name if isinstance(layer, RoutedExperts) else name
        if isinstance(method, W4A8Method):
            found[name] = method.info.kind, method.describe()
        else:
            found[name] = kind_of(layer, name), scheme.describe() if scheme else "unquantized"
    return found


def _layers(model: nn.Module) -> dict[str, Any]:
    return {
        name: layer for name, layer in model.named_modules() if isinstance(layer, LinearBase | RoutedExperts)
    }


def weight_count(layer: Any) -> int:
    """On this rank."""
    if isinstance(layer, RoutedExperts):
        matrices = layer.local_num_experts * (2 + layer.moe_config.is_act_and_mul)
        return matrices * layer.hidden_size * layer.intermediate_size_per_partition
    return sum(layer.output_partition_sizes) * getattr(layer, "input_size_per_partition", layer.input_size)
