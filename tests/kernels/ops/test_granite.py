"""The norm and the experts on weights and activations cut from a real layer; see ../data/cut_granite.py."""

from pathlib import Path

import torch
from safetensors.torch import load_file

from tests.support import kernels as k
from vllm_w4a8.kernels import ops, reference
from vllm_w4a8.kernels.moe import RouterLogits
from vllm_w4a8.kernels.weights import Int4Weight


@k.each_backend
@k.each_dtype
def test_a_real_layer(backend, dtype):
    data = load_file(Path(__file__).parents[1] / "data/granite.safetensors", str(k.DEVICE))
    x, norm = data["x"].to(k.MODEL), data["norm"].to(k.MODEL)
    routing = reference.top_k(RouterLogits(data["logits"], 2, True))
    gate_up, down = (
        Int4Weight(
            data[f"{name}.codes"],
            data[f"{name}.scales"],
            data[f"{name}.zeros"],
            128,
            2 * data[f"{name}.codes"].shape[-1],
        )
        for name in ("gate_up", "down")
    )
    q, scale, normed, _ = ops.rms_norm_quant(x, None, norm, 1e-6, False, dtype)
    assert k.worst_row_error(normed, reference.rms_norm(x, None, norm, 1e-6, False)[0]) < 2e-3
    outputs = {kernels: torch.empty_like(x) for kernels in (backend, "reference")}
    for kernels, out in outputs.items():
        weights = k.prepare(gate_up, dtype, kernels, True), k.prepare(down, dtype, kernels)
        assert not any(weight.format.exact for weight in weights)
        ops.moe(k.moe_call(q, weights, routing, out, x_scale=scale))
    assert k.worst_row_error(*outputs.values()) < (0.012 if dtype == k.INT8 else 0.05)

    gate, up = torch.einsum("mk,enk->men", normed.float(), gate_up.dequantize()).chunk(2, -1)
    terms = torch.einsum("mek,enk->men", torch.nn.functional.silu(gate) * up, down.dequantize())
    unrounded = (terms.take_along_dim(routing.ids[..., None], 1) * routing.weights[..., None]).sum(1)
    assert k.worst_row_error(outputs[backend].float().flatten(), unrounded.flatten()) < 0.08
