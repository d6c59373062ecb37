"""Compiles the Triton kernels for a card that need not be present: `python -m tests.support.offline 90`.

The real launchers run on CPU tensors, under a driver that only names the target, and nothing is launched.
"""

import re
import subprocess
import sys
import tempfile
from dataclasses import replace

import torch
import triton
from triton.backends.compiler import GPUTarget

from vllm_w4a8.kernels import backends, ops
from vllm_w4a8.kernels.gemm import dense
from vllm_w4a8.kernels.moe import Activation, Adapter, Epilogue, MoECall, TopK, pipeline
from vllm_w4a8.kernels.quant_types import MXFP4, NVFP4, Element, QuantType
from vllm_w4a8.kernels.runtime import device
from vllm_w4a8.kernels.triton import gemm, moe_combine_norm
from vllm_w4a8.kernels.tuning.plans import Plan, candidates
from vllm_w4a8.kernels.weights import Fp4Weight, InputMap, Int4Weight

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
    device.capability = gemm.capability = lambda _: arch
    triton.JITFunction.run = lambda self, *a, warmup, **k: compiled.append(run(self, *a, warmup=True, **k))
    return compiled


def disassemble(cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def weight(dtype, rows, columns, group=128, gated=False, exact=False):
    """`group` is INT4's size, or a type of FP4."""
    codes = torch.zeros(2, rows, columns // 2, dtype=torch.uint8)
    if isinstance(group, QuantType):
        stored = Fp4Weight(codes, codes[..., : columns // group.group.k], torch.ones(2, rows), group, columns)
    else:
        stored = Int4Weight(codes, torch.ones(2, rows, -(-columns // group)), None, group, columns)
    return ops.prepare(
        stored,
        QuantType(Element.of(dtype)),
        backend="triton",
        gated=gated,
        exact=exact,
    )


def launch_all(dtype, tiles):
    x, static = torch.zeros(4, 256, dtype=MODEL), torch.ones(1)
    q, scale, _, _ = ops.rms_norm_quant(x, x, x[0], 1e-6, False, dtype)
    ops.rms_norm_quant(x, None, x[0], 1e-6, True, dtype, static)
    ops.rms_norm(x, x, x[0], 1e-6, False)
    ops.rms_norm_route(x, x, x[0], 1e-6, False, dtype, x)
    ops.rms_norm_route(x, x, x[0], 1e-6, False, dtype, x.float(), router_bias=torch.zeros(4))
    routing = TopK(torch.zeros(4, 2, dtype=torch.int32), torch.zeros(4, 2))
    gate_up, down = weight(dtype, 384, 256, gated=True), weight(dtype, 256, 192, 32)
    call = MoECall(x=q, x_scale=scale, gate_up=gate_up, down=down, routing=routing, out=x)
    for tile in tiles:
        pipeline.run(call, Plan(16, (tile, tile)))
    mapped = replace(call, x_scale=static, expert_map=routing.ids[0], down_input_scale=static)
    pipeline.run(mapped, Plan(16, (tiles[0], tiles[0])))
    dense.linear(q, scale, weight(dtype, 128, 256, exact=True), x[0], MODEL, Plan(16, (tiles[-1],)))
    finest = weight(dtype, 128, 256, 32, exact=True)
    dense.linear(q, scale, finest, None, MODEL, Plan(16, (candidates(finest.format)[-1],)))


def launch_fp4(dtype, tiles):
    x, bias = torch.zeros(4, 256, dtype=MODEL), torch.zeros(2, 256, dtype=MODEL)
    routing = TopK(torch.zeros(4, 2, dtype=torch.int32), torch.zeros(4, 2))
    gate_up, down = weight(dtype, 256, 256, MXFP4, gated=True), weight(dtype, 256, 128, NVFP4)
    fused = dict(activation=Activation(alpha=1.7, beta=1.0, limit=7.0), gate_up_bias=bias, down_bias=bias)
    for tile in tiles:
        pipeline.run(
            MoECall(x=x, gate_up=gate_up, down=down, routing=routing, out=x, **fused), Plan(16, (tile, tile))
        )
    for kind in MXFP4, NVFP4:
        dense.linear(
            *ops.quantize(x, dtype),
            weight(dtype, 128, 256, kind, exact=True),
            None,
            MODEL,
            Plan(16, tiles[:1]),
        )


def launch_epilogues(dtype, tile):
    x, static, bias = torch.zeros(4, 256, dtype=MODEL), torch.ones(1), torch.zeros(2, 256, dtype=MODEL)
    order, factors = torch.zeros(2, 256, dtype=torch.int32), torch.ones(2, 256)
    ops.rms_norm_quant(x, x, x[0], 1e-6, False, dtype, pre_quant_scale=factors[:1])
    ops.quantize(x, dtype, input_map=InputMap(order[:1]))
    routing = TopK(torch.zeros(4, 2, dtype=torch.int32), torch.zeros(4, 2))
    adapter = Adapter(torch.zeros(8, 256, dtype=MODEL), torch.clone, order)
    for scale, inputs, given in (
        (
            None,
            InputMap(order, factors),
            dict(
                activation=Activation(alpha=1.7, beta=1.0, limit=7.0),
                gate_up_bias=bias,
                down_bias=bias,
                epilogue=Epilogue(down_pre_quant_scale=factors),
            ),
        ),
        (
            static,
            InputMap(None, factors),
            dict(activation=Activation("situ", up_cap=2.0), epilogue=Epilogue(weight_on_input=True)),
        ),
        (
            None,
            InputMap(order, factors),
            dict(activation=Activation("gelu", gated=False), epilogue=Epilogue(adapter=adapter)),
        ),
    ):
        call = MoECall(
            x=x,
            gate_up=weight(dtype, 256, 256),
            down=weight(dtype, 256, 128 if given["activation"].gated else 256),
            routing=routing,
            out=x,
            input_scale=scale,
            down_input_scale=scale,
            input_map=inputs,
            **given,
        )
        pipeline.run(call, Plan(16, (tile, tile)))


def summing_layout(kernel):
    """How the threads share the squares of a row, which decides the order in which they are added."""
    text = kernel.asm["ttgir"]
    (name,) = re.findall(r"}\) : \(tensor<\w+xf32, (#\w+)>\)", text)
    return re.search(f"^{name} = (.*)", text, re.MULTILINE)[1]


def check_sums_with_norms(compiled, dtype):
    largest = moe_combine_norm.MAX_WIDTH, moe_combine_norm.MAX_TOP_K
    for width, top_k, weighted, fields in (
        (272, 2, False, dict(dtype=dtype)),
        (2048, 8, False, dict(dtype=torch.int8, keep_normed=False)),
        (2880, 4, True, {}),
        (4096, 8, False, {}),
        (7168, 8, False, dict(dtype=dtype, group_size=128)),
        (*largest, True, dict(dtype=dtype, pre_quant_scale=torch.ones(1, largest[0]))),
    ):
        x, positions = torch.zeros(4, width, dtype=MODEL), torch.zeros(4, dtype=torch.int32)
        norm, _ = ops.new_norm(x, x, x[0], 1e-6, False, **fields)
        ops.run_norm(x, norm)
        moe_combine_norm.combine_and_norm(
            x, positions, top_k, norm, row_weights=torch.ones(4) if weighted else None
        )
        apart, fused = compiled[-2:]
        assert summing_layout(fused) == summing_layout(apart), f"the sum's norm has other bits at {width}"
        assert "STACK:0" in disassemble(fused.asm["cubin"]), f"the sum's norm spills registers at {width}"


def main(arch):
    compiled = compile_only(arch)
    launch_all(torch.int8, backends.TRITON.tiles)
    launch_epilogues(torch.float8_e4m3fn if arch >= 90 else torch.int8, backends.TRITON.tiles[0])
    launch_fp4(torch.int8, backends.TRITON.tiles[::3])
    check_sums_with_norms(compiled, torch.float8_e4m3fn if arch >= 89 else torch.int8)
    if arch >= 89:
        x = torch.zeros(4, 384, dtype=MODEL)
        ops.rms_norm_quant_blocks(x, x, x[0], 1e-6, False)
        launch_fp4(torch.float8_e4m3fn, backends.TRITON.tiles[:1])
        launch_all(torch.float8_e4m3fn, backends.TRITON.tiles)
    for kernel in dict.fromkeys(compiled):
        assert kernel.metadata.shared <= (227 if arch in (90, 100) else 99) * 1024, kernel.name
        if kernel.name == "_gemm":
            sass = disassemble(kernel.asm["cubin"])
            assert re.search(r"MMA\b", sass), "the GEMM does not use tensor cores"
            assert not re.search(r"HGMMA\S* RZ", sass), "ptxas replaced an 8-bit MMA by a no-op"
            folded = not kernel.src.constants[(kernel.src.fn.arg_names.index("EXACT"),)]
            assert 90 <= arch < 120 or not folded or "STACK:0" in sass, "the GEMM spills registers"
        print(kernel.name)


if __name__ == "__main__":
    main(int(sys.argv[1]))
