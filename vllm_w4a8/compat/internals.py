"""The private names of vLLM's that the layers use."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from logging import LogRecord
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from vllm import _custom_ops
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEExpertsModular
from vllm.model_executor.layers.fused_moe.runner import moe_runner
from vllm.model_executor.layers.utils import dispatch_unquantized_gemm
from vllm.model_executor.models import utils as model_utils

cutlass_scaled_mm = _custom_ops.cutlass_scaled_mm


def cutlass_scaled_mm_into(
    out: Tensor, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None
) -> None:
    """The op within `cutlass_scaled_mm`, for matrices whose N and K are multiples of 16."""
    torch.ops._C.cutlass_scaled_mm(out, a, b, scale_a, scale_b, bias)


def _never(*args: Any, **kwargs: Any) -> bool:
    return False


class ModularExperts(FusedMoEExpertsModular):
    """Answers the abstract queries by which vLLM picks among its own experts. Ours are never picked so."""

    _supports_current_device = staticmethod(_never)
    _supports_no_act_and_mul = staticmethod(_never)
    _supports_quant_scheme = staticmethod(_never)
    _supports_activation = staticmethod(_never)
    _supports_parallel_config = staticmethod(_never)


def set_input_quant_key(layer: nn.Module, key: Any) -> None:
    """Advertise the `QuantizedActivation` that a layer takes; `get_input_quant_key` reads it back."""
    layer._input_quant_key = key


def float_gemm_of(linear: Any) -> Callable[..., Tensor] | None:
    """What an unquantized linear's method calls with the layer, its input, its weight and its bias."""
    return getattr(linear.quant_method, "_gemm_impl", None)


def has_default_float_gemm(linear: Any) -> bool:
    return float_gemm_of(linear) is dispatch_unquantized_gemm() and not getattr(
        linear, "use_skinny_gemm", False
    )


def replace_float_gemm(linear: Any, gemm: Callable[..., Tensor]) -> None:
    linear.quant_method._gemm_impl = gemm


def make_adaptable(layer: nn.Module) -> None:
    """Let vLLM's LoRA wrap a layer that is being built.

    LoRA finds the device by a list of other methods' weights; `ark_linear` is the one that no checkpoint has.
    It would also swap the experts' method for one that reads float weights, where ours calls the same kernel.
    """
    vars(layer)["ark_linear"] = SimpleNamespace(qweight=torch.empty(0))
    vars(layer)["_replace_quant_method"] = _never


def expert_routing_tables(experts: Any) -> tuple[Tensor, Tensor, Tensor] | None:
    return experts._expert_routing_tables()


def replace_moe_op(runner: Any, op: Callable[..., Any]) -> None:
    """Make one `MoERunner` call `op` where it calls `torch.ops.vllm.moe_forward`."""
    runner._forward_entry = op


def moe_op(runner: Any) -> Callable[..., Any]:
    return runner._forward_entry


def find_moe_runner(layer_name: Any) -> Any:
    """The `MoERunner` that the `layer_name` argument of a MoE op stands for."""
    return moe_runner.get_layer_from_name(moe_runner._resolve_layer_name(layer_name))


def run_moe(
    runner: Any, x: Tensor, router_logits: Tensor, shared_input: Tensor | None, input_ids: Tensor | None
) -> Any:
    """The body of vLLM's MoE op. With a shared expert it gives two outputs, of which that one's is first."""
    return runner._forward_impl(x, router_logits, shared_input, input_ids)


def run_routed_experts(runner: Any, x: Tensor, router_logits: Tensor, input_ids: Tensor | None) -> Tensor:
    """The same, as if the runner had no shared expert."""
    with overridden(runner, _shared_experts=None):
        return run_moe(runner, x, router_logits, None, input_ids)


def shared_expert_of(runner: Any) -> nn.Module:
    """The model's own module."""
    return runner.shared_experts._layer


def leave_summed_output_unscaled(runner: Any) -> None:
    """For a runner whose op gives one output, which holds the shared expert's and the routed scale."""

    def scale(shared: Tensor | None, routed: Tensor) -> Any:
        if shared is None:
            return None, routed
        return type(runner)._maybe_apply_routed_scale_to_output(runner, shared, routed)

    vars(runner)["_maybe_apply_routed_scale_to_output"] = scale


@contextmanager
def overridden(module: nn.Module, **attributes: Any) -> Iterator[None]:
    """Meanwhile these hide the module's own attributes, children and methods."""
    own = vars(module)
    hidden = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(hidden)


def forbid_weight_shortcut(linear: nn.Module) -> None:
    """DeepSeek's fused projection bypasses its method on Hopper if it saw a bfloat16 `weight` being made."""
    if hasattr(linear, "_use_min_latency_gemm"):
        vars(linear)["_use_min_latency_gemm"] = False


@contextmanager
def types_uncompared(now: Callable[[], bool]) -> Iterator[None]:
    """While `now` holds, vLLM does not warn that a tensor's type differs from its parameter's."""

    def keep(record: LogRecord) -> bool:
        return not (record.funcName == "_load_param" and now())

    model_utils.logger.addFilter(keep)
    try:
        yield
    finally:
        model_utils.logger.removeFilter(keep)
