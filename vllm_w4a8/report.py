"""What a loaded model runs and what it weighs. From outside the worker: `llm.apply_model(report)`."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from torch import nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase

from . import __version__
from .checkpoints.scheme import Kind
from .method import W4A8Method
from .model_patches.hoist import count_norms
from .model_patches.router import hoisted_router
from .moe import W4A8MoEMethod
from .options import NAME
from .sites import kind_of

_HALF = 2  # bytes in a 16-bit float


@dataclass(frozen=True)
class Report:
    """One rank's share of a model."""

    layers: dict[str, dict[str, int]]  # kind of layer -> what it runs -> how many do
    norms: int  # those before a decoder layer's attention and its MLP or experts
    norms_hoisted: int
    bytes_held: int  # by the weights in this process; the references hold INT4 as whole bytes
    bytes_packed: int  # on a GPU, with the unquantized weights at 16 bits
    bytes_unquantized: int  # with every weight at 16 bits
    moe_calls: int  # so far; replays of a CUDA graph are not counted
    moe_hand_overs: int  # the calls among them that received the norm's QuantizedActivation
    routers_hoisted: int = 0  # those whose logits come from a norm's op

    def __str__(self) -> str:
        packed, unquantized = self.bytes_packed / 2**30, self.bytes_unquantized / 2**30
        lines = [f"{NAME} {__version__}"]
        for kind, schemes in self.layers.items():
            lines.append(
                f"{kind}: " + "; ".join(f"{runs}, {count} layers" for runs, count in schemes.items())
            )
        lines.append(f"weights: {packed:.2f} GiB packed, {unquantized:.2f} GiB at 16 bits")
        if self.routers_hoisted:
            lines.append(f"routers hoisted: {self.routers_hoisted}")
        lines.append(f"norms hoisted: {self.norms_hoisted} of {self.norms}")
        return "\n  ".join(lines)


def report(model: nn.Module) -> Report:
    """Describe a model that vLLM has loaded."""
    layers: dict[Kind, Counter[str]] = {kind: Counter() for kind in Kind}
    methods: list[W4A8Method] = []
    held = sum(parameter.nbytes for parameter in model.parameters())
    floats = sum(parameter.numel() for parameter in model.parameters())  # the weights left unquantized
    packed = others = 0  # others: the weights in vLLM's own schemes
    for name, layer in model.named_modules():
        if not isinstance(layer, LinearBase | RoutedExperts):
            continue
        method = layer.quant_method
        if isinstance(method, W4A8Method):
            methods.append(method)
            layers[method.site.kind][method.describe()] += 1
            own = [p for key, p in layer.named_parameters() if not key.endswith("bias")]
            floats -= sum(parameter.numel() for parameter in own)
            packed += sum(f.packed_bytes for f in method.formats.values()) or sum(p.nbytes for p in own)
            continue
        if foreign := getattr(layer, "w4a8_foreign", None):
            layers[kind_of(layer, name)][foreign] += 1
            own = list(layer.parameters())
            floats -= sum(parameter.numel() for parameter in own)
            packed += sum(parameter.nbytes for parameter in own)
            others += _weight_count(layer)
            continue
        layers[kind_of(layer, name)]["unquantized"] += 1
        if isinstance(layer, LinearBase):
            count = _weights_held_elsewhere(layer)
            floats += count
            held += count * layer.params_dtype.itemsize
    experts = [method for method in methods if isinstance(method, W4A8MoEMethod)]
    norms, norms_hoisted = count_norms(model)
    return Report(
        layers={kind.value: dict(schemes) for kind, schemes in layers.items() if schemes},
        norms=norms,
        norms_hoisted=norms_hoisted,
        bytes_held=held,
        bytes_packed=packed + floats * _HALF,
        bytes_unquantized=(sum(method.weight_count for method in methods) + others + floats) * _HALF,
        moe_calls=sum(method.calls for method in experts),
        moe_hand_overs=sum(method.hand_overs for method in experts),
        routers_hoisted=sum(hoisted_router(module) is not None for module in model.modules()),
    )


def _weights_held_elsewhere(linear: Any) -> int:
    """On a CPU, vLLM may empty an unquantized linear's parameter and keep the weight for itself."""
    return 0 if linear.weight.numel() else _weight_count(linear)


def _weight_count(layer: Any) -> int:
    if isinstance(layer, RoutedExperts):
        matrices = layer.local_num_experts * (2 + layer.moe_config.is_act_and_mul)
        return matrices * layer.hidden_size * layer.intermediate_size_per_partition
    return sum(layer.output_partition_sizes) * getattr(layer, "input_size_per_partition", layer.input_size)
