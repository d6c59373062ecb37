"""What zero points, small groups and pre-quant scales cost a MoE layer on a GPU.

    python -m eval.formats [--cases NAME ...] [--rounds N] [--output FILE]

The layer has Qwen3-30B-A3B's shape. Each case runs the norm and the experts in a CUDA graph, with a
new routing for every call. It does not import vLLM.
"""

import argparse
import json
import statistics
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor
from triton.testing import do_bench_cudagraph

from vllm_w4a8.kernels import ops, reference
from vllm_w4a8.kernels.moe import MoECall, RouterLogits, Routing
from vllm_w4a8.kernels.quant_types import INT8, QuantType
from vllm_w4a8.kernels.weights import InputMap, Int4Weight, KernelWeight

EXPERTS, TOP_K, HIDDEN, WIDTH = 128, 8, 2048, 768
TOKENS = (1, 32, 512, 8192)
ROUTINGS = 8  # together they touch more weights than L2 holds
BASELINE = "symmetric, groups of 128"
DEFAULT = "zero points, groups of 64"  # of the quantizer, and of rounding on load

Pair = tuple[KernelWeight, KernelWeight]


@cache
def weights(group: int, zeros: bool) -> Pair:
    def matrix(rows: int, columns: int, gated: bool) -> KernelWeight:
        codes = torch.randint(256, (EXPERTS, rows, columns // 2), dtype=torch.uint8)
        scales = (torch.rand(EXPERTS, rows, columns // group) + 1) / (8 * columns**0.5)
        points = torch.randint(6, 11, scales.shape, dtype=torch.uint8) if zeros else None
        return ops.prepare(Int4Weight(codes, scales, points, group, columns), QuantType(INT8), gated=gated)

    return matrix(2 * WIDTH, HIDDEN, True), matrix(HIDDEN, WIDTH, False)


def cases() -> dict[str, Callable[[Tensor, Routing, Tensor], None]]:
    gain, factors = torch.ones(HIDDEN, dtype=torch.bfloat16), torch.rand(EXPERTS, HIDDEN) + 0.5
    order = torch.rand(EXPERTS, HIDDEN).argsort().int()

    def layer(
        x: Tensor,
        routing: Routing,
        out: Tensor,
        group: int = 128,
        zeros: bool = False,
        in_norm: Tensor | None = None,
        after_norm: InputMap | None = None,
    ) -> None:
        """Where the experts quantize for themselves, the norm's own 8-bit output goes unused."""
        q, scale, normed, _ = ops.rms_norm_quant(x, x, gain, 1e-6, False, torch.int8, pre_quant_scale=in_norm)
        assert normed is not None
        pair = weights(group, zeros)
        rows, scales = (normed, None) if after_norm else (q, scale)
        ops.moe(
            MoECall(
                x=rows,
                x_scale=scales,
                gate_up=pair[0],
                down=pair[1],
                routing=routing,
                out=out,
                input_map=after_norm,
            )
        )

    return {
        BASELINE: layer,
        DEFAULT: partial(layer, group=64, zeros=True),
        "zero points": partial(layer, zeros=True),
        "groups of 32": partial(layer, group=32),
        "shared pre-quant scale, in the norm": partial(layer, in_norm=factors[:1]),
        "shared pre-quant scale, in its own pass": partial(layer, after_norm=InputMap(None, factors[:1])),
        "a pre-quant scale for each expert": partial(layer, after_norm=InputMap(None, factors)),
        "activation order": partial(layer, after_norm=InputMap(order)),
    }


def calls(case: Callable[..., None], tokens: int) -> Callable[[], None]:
    torch.manual_seed(tokens)
    x, out = torch.randn(2, tokens, HIDDEN, dtype=torch.bfloat16)
    routings = [
        reference.top_k(RouterLogits(torch.randn(tokens, EXPERTS), TOP_K, True)).contiguous()
        for _ in range(ROUTINGS)
    ]

    def run() -> None:
        for routing in routings:
            case(x, routing, out)

    return run


def microseconds(chosen: dict[str, Callable[..., None]], rounds: int) -> dict[str, dict[int, float]]:
    """The cases take turns at each batch size, so that a drifting clock favours none."""
    times: dict[str, dict[int, float]] = {name: {} for name in chosen}
    for tokens in TOKENS:
        runs = [calls(case, tokens) for case in chosen.values()]
        for run in runs:
            run()
        torch.cuda.synchronize()  # the timer has a stream of its own
        found = [
            [do_bench_cudagraph(run, rep=10, return_mode="median") for run in runs] for _ in range(rounds)
        ]
        for row, milliseconds in zip(times.values(), zip(*found, strict=True), strict=True):
            row[tokens] = 1000 * statistics.median(milliseconds) / ROUTINGS
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output", type=Path, help="a JSON file")
    parser.add_argument("--cases", nargs="+", metavar="NAME", help=f"such as {DEFAULT!r} (default: all)")
    parser.add_argument("--rounds", type=int, default=3, help="through the cases; the median counts")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU")
    with torch.device("cuda"):
        known = cases()
        if unknown := set(arguments.cases or ()) - known.keys():
            parser.error(f"{sorted(unknown)} are not among {list(known)}")
        chosen = {name: known[name] for name in (BASELINE, *(arguments.cases or known))}
        times = microseconds(chosen, arguments.rounds)
    for name, row in times.items():
        ratio = statistics.geometric_mean(row[tokens] / times[BASELINE][tokens] for tokens in TOKENS)
        print(f"{name:42}", *(f"{row[tokens]:8.1f}" for tokens in TOKENS), f"us  {ratio:.3f}x")
    if arguments.output:
        result = {"device": torch.cuda.get_device_name(), "microseconds": times}
        arguments.output.write_text(json.dumps(result, indent=1) + "\n")


if __name__ == "__main__":
    main()
