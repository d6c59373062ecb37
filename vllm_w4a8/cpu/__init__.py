"""CPU mode: with `W4A8_CPU=1`, vLLM's official CUDA wheel runs on PyTorch's CPU ops.

vLLM imports this module in every process, so it imports nothing heavy.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

SWITCH = "W4A8_CPU"
FP8_CACHES = "fp8", "fp8_e4m3"  # of `--kv-cache-dtype`
will_run: ContextVar[bool] = ContextVar("will_run", default=True)


def enabled() -> bool:
    """Whether the user has asked for CPU mode."""
    value = os.environ.get(SWITCH, "")
    if value not in ("", "0", "1"):
        raise ValueError(f"{SWITCH} must be 1 (run on the CPU) or 0, not {value!r}")
    return value == "1"


@contextmanager
def only_building() -> Iterator[None]:
    """For a model that stands in for one on a GPU and never runs, so that CPU mode refuses none of it."""
    import torch

    token, stream = will_run.set(False), torch.cuda.Stream
    vars(torch.cuda)["Stream"] = torch.cpu.Stream  # some models make streams as they are built
    try:
        yield
    finally:
        vars(torch.cuda)["Stream"] = stream
        will_run.reset(token)


def platform() -> str | None:
    """The `vllm.platform_plugins` entry point."""
    if not enabled():
        return None
    # vLLM uses its Triton-free model runner only if Triton finds no GPU, and looks right after this call.
    # An empty list would not do: vLLM takes that for a GPU that will be assigned later.
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    # An engine process of its own would import vLLM again, only to compete for the same cores.
    os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    return "vllm_w4a8.cpu.torch_platform.TorchCpuPlatform"


def register() -> None:
    """The `vllm.general_plugins` entry point."""
    if enabled():
        from vllm_w4a8.compat import cpu_patches as patches

        patches.install()
