"""Compiles the Triton kernels for a card that need not be present: `python -m tests.support.offline 90`.

The real launchers run on CPU tensors, under a driver that only names the target, and nothing is launched.
"""

import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget

from vllm_w4a8.kernels import dense, device, experts, ops
from vllm_w4a8.kernels.plans import Plan, candidates
from vllm_w4a8.kernels.routing import Chosen
from vllm_w4a8.kernels.tiles import TRITON_TILES
from vllm_w4a8.kernels.variants import Activation, Adapter, InputMap, Variant
from vllm_w4a8.kernels.weights import Int4Weight

MODEL = torch.bfloat16


class AbsentCard:
    def __init__(self, arch):
        self.arch = arch

    def get_current_target(self):
        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, index):
        return 0


def compile_only(arch):
    """From now on a launch compiles its kernel and adds it to the list that this returns."""
    compiled, run = [], triton.JITFunction.run
    triton.runtime.driver.set_active(AbsentCard(arch))
    device.capability = lambda _: arch
    triton.JITFunction.run = lambda self, *a, warmup, **k: compiled.append(run(self, *a, warmup=True, **k))
    return compiled


def disassemble(cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def weight(dtype, rows, columns, group=128, gated=False, exact=False):
    scales = torch.ones(2, rows, -(-columns // group))
    scales[..., 1:] /= 300 if exact else 1
    codes = torch.zeros(2, rows, columns // 2, dtype=torch.uint8)
    return ops.prepare(Int4Weight(codes, scales, None, group, columns), dtype, gated, "triton")


def launch_all(dtype, tiles):
    x, static = torch.zeros(4, 256, dtype=MODEL), torch.ones(1)
    q, scale, _, _ = ops.rms_norm_quant(x, x, x[0], 1e-6, False, dtype)
    ops.rms_norm_quant(x, None, x[0], 1e-6, True, dtype, static)
    ops.rms_norm_route(x, x, x[0], 1e-6, False, dtype, x)
    routing = Chosen(torch.zeros(4, 2, dtype=torch.int32), torch.zeros(4, 2))
    pair = weight(dtype, 384, 256, gated=True), weight(dtype, 256, 192, 32)
    for tile in tiles:
        experts.moe(q, scale, *pair, routing, x, None, None, None, plan=Plan(16, (tile, tile)))
    experts.moe(
        q, static, *pair, routing, x, routing.ids[0], static, None, plan=Plan(16, (tiles[0], tiles[0]))
    )
    dense.linear(q, scale, weight(dtype, 128, 256, exact=True), x[0], MODEL, Plan(16, (tiles[-1],)))
    finest = weight(dtype, 128, 256, 32, exact=True)
    dense.linear(q, scale, finest, None, MODEL, Plan(16, (candidates(finest.format)[-1],)))


def launch_variants(dtype, tile):
    x, static, bias = torch.zeros(4, 256, dtype=MODEL), torch.ones(1), torch.zeros(2, 256, dtype=MODEL)
    order, factors = torch.zeros(2, 256, dtype=torch.int32), torch.ones(2, 256)
    ops.rms_norm_quant(x, x, x[0], 1e-6, False, dtype, factors=factors[:1])
    ops.quantize(x, dtype, inputs=InputMap(order[:1]))
    routing = Chosen(torch.zeros(4, 2, dtype=torch.int32), torch.zeros(4, 2))
    adapter = Adapter(torch.zeros(8, 256, dtype=MODEL), torch.clone, order)
    for scale, inputs, variant in (
        (
            None,
            InputMap(order, factors),
            Variant(Activation(alpha=1.7, beta=1.0, limit=7.0), bias, bias, factors),
        ),
        (static, InputMap(None, factors), Variant(Activation("situ", up_cap=2.0), weight_on_input=True)),
        (None, InputMap(order, factors), Variant(Activation("gelu", gated=False), adapter=adapter)),
    ):
        pair = weight(dtype, 256, 256), weight(dtype, 256, 128 if variant.activation.gated else 256)
        plan = Plan(16, (tile, tile))
        experts.moe(x, None, *pair, routing, x, None, scale, None, scale, plan, inputs, variant)


def main(arch):
    compiled = compile_only(arch)
    launch_all(torch.int8, TRITON_TILES)
    launch_variants(torch.float8_e4m3fn if arch >= 90 else torch.int8, TRITON_TILES[0])
    if arch >= 89:
        launch_all(torch.float8_e4m3fn, TRITON_TILES)
    for kernel in dict.fromkeys(compiled):
        assert kernel.metadata.shared <= (227 if arch in (90, 100) else 99) * 1024, kernel.name
        if kernel.name == "_gemm":
            sass = disassemble(kernel.asm["cubin"])
            assert re.search(r"MMA\b", sass), "the product does not use tensor cores"
            assert not re.search(r"HGMMA\S* RZ", sass), "ptxas replaced an 8-bit MMA by a no-op"
        print(kernel.name)


if __name__ == "__main__":
    main(int(sys.argv[1]))
