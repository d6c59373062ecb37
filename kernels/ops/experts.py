"""The op of a MoE layer, and what its caller must know beforehand."""

from dataclasses import replace
from itertools import takewhile

import torch

from .. import backends, reference
from ..moe import MoECall, SharedFormat, pipeline, scratch
from ..moe.shared import MAX_TOKENS
from ..norm import Norm
from ..runtime import launch_cache
from ..weights import LayerFormats, WeightFormat
from .checks import check_moe


def moe_scratch_bytes(
    tokens: int,
    top_k: int,
    gate_up: WeightFormat,
    down: WeightFormat,
    out_dtype: torch.dtype,
    gathers: bool = False,
) -> int:
    """The scratch memory that `moe` needs for this many tokens, or for any fewer. See `InputMap.gathers`."""
    if not backends.of(gate_up).launches_kernels:
        return 0
    return scratch.total_bytes(tokens * top_k, (gate_up, down), out_dtype, gathers)


def fuses_top_k(gate_up: WeightFormat, router_experts: int, top_k: int) -> bool:
    """Whether `moe` takes `RouterLogits` with a weight of this format."""
    return backends.of(gate_up).fuses_top_k(gate_up, router_experts, top_k)


def shared_tokens(
    top_k: int, routed: int, layer: LayerFormats, shared: SharedFormat, device: torch.device
) -> int:
    """The most tokens for which `moe` should get a shared expert, which may be none.

    The router has `routed` experts over all ranks. The call can have no input map and no epilogue.
    The meta device stands for a card that is not at hand, and gets the most that any might.
    """
    if not backends.of(layer[0]).launches_kernels:
        return MAX_TOKENS
    if device.type == "meta":
        return MAX_TOKENS if all(backends.on_gpu(form).decode for form in layer) else 0
    fuses = (pipeline.fuses_shared(1 + n, top_k, routed, layer, shared, device) for n in range(MAX_TOKENS))
    return sum(takewhile(bool, fuses))


def load_shared(call: MoECall) -> None:
    """Load the kernels for such a call with its shared expert. This one may have too many tokens for them."""
    call, form = _checked(call), call.gate_up.format
    if backends.of(form).launches_kernels and (decode := backends.on_gpu(form).decode):
        decode.load(call)


def fuses_norm(call: MoECall) -> bool:
    """Whether `moe` takes this call with a `norm`. For one layer, only the number of tokens decides."""
    return not backends.of(call.gate_up.format).launches_kernels or pipeline.fuses_norm(call)


def load_norm(call: MoECall, norm: Norm) -> None:
    """Load the kernel for such a call with this norm. This one may have a size that does not take it."""
    check_moe(replace(call, norm=norm))
    if backends.of(call.gate_up.format).launches_kernels:
        pipeline.load_norm(call, norm)


def moe(call: MoECall) -> None:
    """Write the experts' weighted sum into `call.out`; see `reference.moe`."""
    if not backends.of(call.gate_up.format).launches_kernels:
        reference.moe(_checked(call))
    elif (
        call.epilogue is not None and call.epilogue.adapter is not None
    ):  # not worth describing: never replayed
        _launch(call)
    else:
        launch_cache.run_described(_launch, call)


def _launch(call: MoECall) -> None:
    call = _checked(call)
    if call.x.shape[0]:
        pipeline.run(call)


def _checked(call: MoECall) -> MoECall:
    """The call as the kernels read it. Copies are made now, so that none comes between two PDL launches."""
    check_moe(call)
    routing = call.routing.contiguous()
    expert_map = None if call.expert_map is None else call.expert_map.int().contiguous()
    if routing is call.routing and expert_map is call.expert_map:
        return call
    return replace(call, routing=routing, expert_map=expert_map)
