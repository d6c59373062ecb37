"""Check the kernels against their PyTorch reference on this GPU, and time them. It needs no model."""

import argparse
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

    from ..kernels.quant_types import Element
    from ..kernels.verify import Shape

_BATCHES = (1, 4, 16, 128, 1024, 8192)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--kernels",
        nargs="+",
        choices=("hopper", "ampere", "triton"),
        help="the back ends (default: all that run on this card)",
    )


def disagreements(
    backend: str, inputs: "Element", shape: "Shape", device: "torch.device", dtype: "torch.dtype"
) -> list[str]:
    """Prints a line for each type of weight."""
    from tqdm import tqdm

    from ..kernels import verify
    from ..kernels.quant_types import INT4, INT8, MXFP4, NVFP4, QuantType

    suites = {}
    for weight in QuantType.grouped(INT4, 64), MXFP4, NVFP4:
        layer = verify.formats(shape, backend, weight, inputs)
        suites[f"{weight.name} x {inputs} on {backend}"] = verify.findings(layer, shape.top_k, device, dtype)
    if (backend, inputs) == ("ampere", INT8):
        linear = 5 * shape.width, shape.hidden, device, dtype
        suites["INT8 x INT8 on the GEMV"] = verify.gemv_findings(*linear)
        suites["16 bits on the GEMV"] = verify.float_gemv_findings(*linear)
    wrong = []
    for name, suite in suites.items():
        found = list(tqdm(suite, name, leave=False, unit=" cases"))
        print(f"{name}: {sum(each.agrees for each in found)} of {len(found)} cases agree", flush=True)
        wrong += [f"{name}, {each.kernels}: off by {each.error:.1%}" for each in found if not each.agrees]
    return wrong


def run(arguments: argparse.Namespace) -> None:
    import torch

    from ..kernels import backends, verify
    from ..kernels.quant_types import FP8, INT4, INT8, QuantType
    from ..kernels.runtime.device import capability
    from ..kernels.tuning import autotune

    if not torch.cuda.is_available() or (card := capability(device := autotune.device())) < 80:
        raise ValueError("it needs an NVIDIA GPU of compute capability 8.0 or later")
    running = [name for name, backend in backends.ON_GPU.items() if backend.runs_on(card)]
    if others := set(arguments.kernels or ()) - set(running):
        raise ValueError(f"the {others.pop()} kernels do not run on compute capability {card / 10}")
    print(f"{torch.cuda.get_device_name(device)}, with the kernels for compute capability {card / 10}")
    torch.manual_seed(0)
    cases = [
        (name, inputs) for name in arguments.kernels or running for inputs in (INT8, FP8)[: 1 + (card >= 89)]
    ]
    wrong = [line for case in cases for line in disagreements(*case, verify.RAGGED, device, torch.bfloat16)]
    if wrong:
        raise SystemExit(
            "\n  ".join(["These kernels are wrong on this card. Do not serve with them:", *wrong])
        )

    shape = verify.Shape(experts=128, hidden=2048, width=768, top_k=8)
    print("\nMicroseconds for Qwen3-30B-A3B's experts in INT4, without the router:")
    print(f"{'Tokens':<16}" + "".join(f"{tokens:>9}" for tokens in _BATCHES))
    for name, inputs in cases:
        layer = verify.formats(shape, name, QuantType.grouped(INT4, 64), inputs)
        times = autotune.microseconds(layer, shape.top_k, _BATCHES)
        print(f"{f'{inputs} on {name}':<16}" + "".join(f"{time:>9.1f}" for time in times), flush=True)
