"""Every name that CPU mode replaces inside vLLM. It uses private vLLM names nowhere else."""

import functools
import operator
import pkgutil
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from vllm.model_executor.kernels.linear import _POSSIBLE_FP8_BLOCK_KERNELS
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding
from vllm.platforms import PlatformEnum

from ..cpu import experts, runner_ops
from ..cpu.linear import linear
from ..errors import NotInCpuMode
from .cpu_block_fp8 import TorchBlockFp8


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    """Stands in for a step that only serves compiled kernels."""


def _as_it_is(weight: torch.Tensor) -> torch.Tensor:
    """Stands in for a layout that only compiled kernels read."""
    return weight


def _biased_top_k(
    x: Any,
    logits: Any,
    bias: Any,
    top_k: int,
    renormalize: bool,
    scoring: str,
    fused: int,
    scale: float,
    scales: bool,
) -> Any:
    if (renormalize, scoring, fused, scales) != (True, "sqrtsoftplus", 0, True):
        raise NotInCpuMode(f"this {scoring} routing")
    return experts.sqrtsoftplus_top_k(logits, bias, top_k, scale)


def _keeping_the_bias(make: Callable[..., None]) -> Callable[..., None]:
    """Without groups, vLLM's router for CPUs passes over a softmax's bias. One group is as good as none."""

    def init(router: Any, *args: Any, **kwargs: Any) -> None:
        make(router, *args, **kwargs)
        biased = router.scoring_func == "softmax" and router.e_score_correction_bias is not None
        if biased and not router.use_grouped_topk and router.custom_routing_function is None:
            router.use_grouped_topk, router.num_expert_group, router.topk_group = True, 1, 1

    return init


def _to_fp8(out: torch.Tensor, x: torch.Tensor, scale: torch.Tensor, *group_shape: Any) -> None:
    out.copy_((x.float() / scale).clamp(-448, 448))


def _opaque_moe_op(runner: Any) -> Callable[..., Any]:
    """As on a GPU, torch.compile sees the MoE as one op. vLLM's CPU path would trace into it."""
    return torch.ops.vllm.moe_forward if runner.shared_experts is None else torch.ops.vllm.moe_forward_shared


_RUNNER_OPS = (
    runner_ops.gather_block_table_cpu,
    runner_ops.compute_slot_mapping_cpu,
    runner_ops.prepare_prefill_inputs_cpu,
    runner_ops.prepare_pos_seq_lens_cpu,
    runner_ops.combine_sampled_and_draft_tokens_cpu,
    runner_ops.post_update_cpu,
    runner_ops.get_prompt_logprobs_token_ids_cpu,
    runner_ops.gumbel_sample_cpu,
    runner_ops.apply_logit_bias_cpu,
)
_LAYERS = "vllm.model_executor.layers"
_EXPERTS = f"{_LAYERS}.fused_moe.experts.cpu_moe:CPUUnquantizedExperts"
_PASSES = "vllm.compilation.passes"

# (module or class, attribute, replacement)
REPLACEMENTS: list[tuple[str, str, Callable[..., Any]]] = [
    *(("vllm._cpu_ops", op.__name__, op) for op in _RUNNER_OPS),
    ("vllm._cpu_ops", "cpu_attn_get_scheduler_metadata", _do_nothing),
    # This check would want AVX-512 for an FP8 cache.
    ("vllm.v1.attention.backends.cpu_attn", "_get_attn_isa", _do_nothing),
    (f"{_LAYERS}.utils", "check_cpu_sgl_kernel", lambda n, k, dtype: False),  # compiled GEMMs for AMX
    (f"{_LAYERS}.utils", "cpu_unquantized_gemm", lambda layer, *operands: linear(*operands)),
    (f"{_LAYERS}.rotary_embedding.base:RotaryEmbedding", "forward_cpu", RotaryEmbedding.forward_native),
    (f"{_LAYERS}.fused_moe.runner.moe_runner:MoERunner", "_select_forward", _opaque_moe_op),
    (f"{_LAYERS}.fused_moe.router.cpu_router:CPURouter", "__init__", _keeping_the_bias(CPURouter.__init__)),
    (_EXPERTS, "process_weights_after_loading", experts.prepare_weights),
    (_EXPERTS, "apply", experts.apply),
    # vLLM inspects a model class in a new interpreter, which takes many seconds, only to keep CUDA unstarted.
    ("vllm.model_executor.models.registry", "_run_in_subprocess", operator.call),
    # This pass only removes copies, and names CUDA ops.
    (f"{_PASSES}.utility.fix_functionalization:FixFunctionalizationPass", "__call__", _do_nothing),
]

# Ops that vLLM takes from `torch.ops._C` on every CPU.
_COMPILED_OPS: dict[str, Callable[..., Any]] = {
    "init_cpu_memory_env": _do_nothing,
    "causal_conv1d_weight_pack": _as_it_is,
    "convert_weight_packed": _as_it_is,
    "biased_topk_cpu": _biased_top_k,
    "gelu_new": lambda out, x: out.copy_(F.gelu(x, approximate="tanh")),
    "gelu_fast": lambda out, x: out.copy_(F.gelu(x, approximate="tanh")),
    "gelu_quick": lambda out, x: out.copy_(x * torch.sigmoid(1.702 * x)),
    "static_scaled_fp8_quant": _to_fp8,
    "silu_and_mul_quant": lambda out, x, scale: _to_fp8(out, SiluAndMul.forward_native(x), scale),
}


@functools.cache
def install() -> None:
    """Make the replacements, once in a process."""
    for path, name, replacement in REPLACEMENTS:
        owner = pkgutil.resolve_name(path)
        if not hasattr(owner, name):
            raise RuntimeError(f"CPU mode replaces {path}.{name}, which this version of vLLM does not have")
        setattr(owner, name, replacement)
    for name, replacement in _COMPILED_OPS.items():
        setattr(torch.ops._C, name, replacement)
    _POSSIBLE_FP8_BLOCK_KERNELS[PlatformEnum.CPU] = [TorchBlockFp8]
    # For `cpu.attention`.
    Attention.w4a8_cache_scales = property(lambda layer: (layer._k_scale, layer._v_scale))  # type: ignore[attr-defined]
