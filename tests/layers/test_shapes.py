"""The experts of the models that people serve: every rank's shard at TP 1, 2, 4 and 8, against floats.

Each shard is cut from a checkpoint's tensors by the loader's own code, and gets the model's real top-k and
expert count with three of the experts present. Without a GPU the references run, at a hidden size of 64.
This file does not import vLLM.
"""

import pytest
import torch

from tests.support import kernels as k
from tests.support.compressed import quantization_config
from tests.support.float_formats import FP4_FORMATS
from vllm_w4a8.checkpoints.formats import format_of
from vllm_w4a8.kernels import ops, reference
from vllm_w4a8.kernels.moe import Activation, Epilogue, MoECall, RouterLogits
from vllm_w4a8.kernels.weights import Fp4Weight
from vllm_w4a8.loading.act_order import gate_up_rows, take_rows
from vllm_w4a8.loading.shard import Columns, Staging

CLAMPED, OAI = Activation(limit=10.0), Activation(alpha=1.702, beta=1.0, limit=7.0)
SILU, RELU2 = Activation(), Activation("relu2", gated=False)
PRESENT, TOKENS = 3, (1, 77)

# hidden size, intermediate size, experts, top-k, and what is not plain SiLU with groups of 128
SHAPES = {
    "DeepSeek-V4-Flash": (4096, 2048, 256, 6, dict(activation=CLAMPED, group="mxfp4")),
    "DeepSeek-V4-Pro": (7168, 3072, 384, 6, dict(activation=CLAMPED, group="mxfp4")),
    "MiniMax-M3": (6144, 3072, 128, 4, dict(activation=OAI)),
    "Kimi-K3": (3584, 3072, 896, 16, dict(activation=Activation("situ", gate_cap=4.0), group="mxfp4")),
    "Kimi-K2.5": (7168, 2048, 384, 8, dict(group=32)),
    "GLM-5": (6144, 2048, 256, 8, {}),
    "MiniMax-M2.5": (3072, 1536, 256, 8, {}),
    "Qwen3.5-35B-A3B": (2048, 512, 256, 8, {}),
    "Gemma-4-26B-A4B": (2816, 704, 128, 8, dict(activation=Activation("gelu_tanh"))),
    "Qwen3.5-122B-A10B": (3072, 1024, 256, 8, {}),
    "Qwen3.5-397B-A17B": (4096, 1024, 512, 10, {}),
    "Qwen3-30B-A3B": (2048, 768, 128, 8, {}),
    "Qwen3-235B-A22B": (4096, 1536, 128, 8, {}),
    "Qwen3-Coder-480B": (6144, 2560, 160, 8, {}),
    "Qwen3-Next-80B-A3B": (2048, 512, 512, 10, {}),
    "DeepSeek-V3": (7168, 2048, 256, 8, {}),
    "gpt-oss": (2880, 2880, 128, 4, dict(activation=OAI, bias=True, group="mxfp4")),
    "Qwen3.5-35B-A3B-NVFP4": (2048, 512, 256, 8, dict(group="nvfp4")),
    "Nemotron-3-Nano-NVFP4": (2688, 1856, 128, 6, dict(activation=RELU2, group="nvfp4")),
    "Nemotron-3-Nano": (2688, 1856, 128, 6, dict(activation=RELU2, group=64)),
    "Nemotron-3-Super": (1024, 2688, 512, 22, dict(activation=RELU2)),
    "GLM-4.7-Flash": (2048, 1536, 64, 4, {}),
    "GLM-4.5": (5120, 1536, 160, 8, {}),
    "GLM-4.5-Air": (4096, 1408, 128, 8, {}),
    "MiMo-V2-Flash": (4096, 2048, 256, 8, {}),
    "Llama-4": (5120, 8192, 128, 1, dict(weight_on_input=True)),
    "Mixtral-8x7B": (4096, 14336, 8, 2, {}),
}
IN_EVERY_RUN = ("Gemma-4-26B-A4B", "gpt-oss", "Nemotron-3-Nano-NVFP4", "GLM-4.5-Air")


def loaded_columns(down, columns):
    """One rank's down matrix, and the order of its columns."""
    if isinstance(down, Fp4Weight):
        config = FP4_FORMATS[f"compressed-{down.type.name.lower()}"].config
        stored = dict(weight_packed=down.codes, weight_scale=down.scales.view(down.type.scale_dtype))
        stored |= dict(weight_global_scale=1 / down.row_scales[:, :1]) if down.type.name == "NVFP4" else {}
    else:
        config = quantization_config(group_size=down.group_size)
        stored = dict(weight_packed=down.codes.view(torch.int32), weight_scale=down.scales)
    scheme = format_of(config).scheme("down_proj")
    staging, layer = (
        Staging("experts", "", scheme, columns, dict.fromkeys(range(PRESENT), "down"), True),
        torch.nn.Module(),
    )
    with torch.device(k.DEVICE):
        staging.create(layer, [PRESENT], [down.rows], k.MODEL, staging.receive)
    for name, tensors in stored.items():
        parameter = getattr(layer, name)
        for expert, tensor in enumerate(tensors):
            parameter.data[expert] = staging.receive(parameter.spec, tensor, down.rows, [expert])
    loaded = staging.take(layer)
    return loaded.weight, loaded.inputs.perm


def check(hidden, width, experts, top_k, activation=SILU, group=128, bias=False, weight_on_input=False):
    torch.manual_seed(0)
    halves, epilogue = 1 + activation.gated, Epilogue(weight_on_input=True) if weight_on_input else None
    gate_up = k.random_weight(PRESENT, halves * width, hidden, group=group, zeros=False)
    down = k.random_weight(PRESENT, hidden, width, group=group, zeros=False)
    if isinstance(down, Fp4Weight):  # a checkpoint has one scale for the matrix, or none
        down.row_scales.fill_(2.0**-15 if group == "nvfp4" else 1)
        down.scales.sub_(0 if group == "nvfp4" else 15)
    first_bias, last_bias = (
        bias * torch.randn(PRESENT, n, device=k.DEVICE).to(k.MODEL) / 8 for n in (gate_up.rows, hidden)
    )
    x = torch.randn(max(TOKENS), hidden, device=k.DEVICE).to(k.MODEL)
    expert_map = torch.full((experts,), -1, dtype=torch.int32, device=k.DEVICE)
    expert_map[-PRESENT:] = torch.arange(PRESENT)
    logits = torch.randn(len(x), experts, device=k.DEVICE) / 4 + 2 * (expert_map >= 0)
    chosen = reference.top_k(RouterLogits(logits, top_k, False))
    weights = torch.stack([(chosen.weights * (expert_map[chosen.ids] == e)).sum(-1) for e in range(PRESENT)])[
        ..., None
    ]
    before, after = (weights, weights > 0) if weight_on_input else (1, weights)
    intermediate = reference.activate(
        x.float() * before @ gate_up.dequantize().mT + first_bias[:, None], activation
    )
    down_floats = down.dequantize()

    for ranks, rank in ((size, rank) for size in (1, 2, 4, 8) for rank in range(size)):
        count = width // ranks
        mine = torch.arange(rank * count, (rank + 1) * count, device=k.DEVICE)
        expected = ((intermediate[..., mine] @ down_floats[..., mine].mT + last_bias[:, None]) * after).sum(0)
        rows = torch.cat([mine + half * width for half in range(halves)])
        shard = gate_up[:, rows]
        down_shard, order = loaded_columns(down, Columns(rank * count, count, width))
        moved = gate_up_rows(shard, order, activation.gated, interleaved=False)
        moved_bias = first_bias[:, rows].gather(1, moved.clamp(min=0)) * (moved >= 0)
        biases = dict(gate_up_bias=moved_bias, down_bias=last_bias) if bias else {}
        kernels = "auto" if k.ON_GPU else "reference"
        pair = (
            ops.prepare(
                take_rows(shard, moved),
                k.per_token(k.INT8),
                gated=activation.gated and not epilogue,
                backend=kernels,
            ),
            ops.prepare(down_shard, k.per_token(k.INT8), backend=kernels),
        )
        for tokens in TOKENS:
            routing, out = RouterLogits(logits[:tokens], top_k, False), torch.full_like(x[:tokens], torch.nan)
            routing = routing if ops.fuses_top_k(pair[0].format, experts, top_k) else reference.top_k(routing)
            operands = dict(x=x[:tokens], gate_up=pair[0], down=pair[1], routing=routing, out=out)
            ops.moe(
                MoECall(**operands, **biases, activation=activation, expert_map=expert_map, epilogue=epilogue)
            )
            assert k.worst_row_error(out.float(), expected[:tokens]) < 0.08, (
                f"rank {rank} of {ranks}, {tokens} tokens"
            )


@pytest.mark.parametrize(
    "model",
    [
        name if k.ON_GPU or name in IN_EVERY_RUN else pytest.param(name, marks=pytest.mark.slow)
        for name in SHAPES
    ],
)
def test_every_ranks_shard(model):
    hidden, *sizes, features = SHAPES[model]
    check(hidden if k.ON_GPU else 64, *sizes, **features)
