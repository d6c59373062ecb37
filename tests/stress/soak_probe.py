"""What the soak reads from inside the server's worker, and the faults that it plants there afterwards."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from cuda.bindings import driver, nvrtc
from torch._dynamo.utils import clear_compilation_metrics, get_compilation_metrics
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from vllm_w4a8.kernels.cuda import routing
from vllm_w4a8.kernels.cuda.macros import RouterKind
from vllm_w4a8.kernels.runtime.nvrtc import Target
from vllm_w4a8.report import report

_compiled: list[str] = []


@triton.jit
def _planted(X: tl.tensor) -> None:
    tl.store(X, 1.0)


def _note_calls(module: Any, name: str) -> None:
    original: Callable[..., Any] = getattr(module, name)

    def noted(*arguments: Any) -> Any:
        _compiled.append(f"nvrtc {name}")
        return original(*arguments)

    setattr(module, name, noted)


class Probe:
    """Mixed into the worker. Code that comes from a cache on disk counts as compiled too."""

    def soak_watch(self: Any) -> str:
        def note(src: Any, **unused: Any) -> None:
            _compiled.append(f"triton {getattr(src, 'fn', src).__module__}.{src.name}")

        triton.knobs.compilation.listener = note
        _note_calls(nvrtc, "nvrtcCompileProgram")
        _note_calls(driver, "cuModuleLoadData")
        clear_compilation_metrics()
        return str(report(self.get_model()))

    def soak_compilations(self) -> list[str]:
        """The compiler and the function's name, for each since the last call."""
        found = _compiled.copy()
        for frame in get_compilation_metrics():  # torch.compile's, its autotuning included
            module = str(frame.co_filename).removesuffix(".py").replace("/", ".")
            found.append(f"inductor {module[module.rfind('.vllm.') + 1 :]}.{frame.co_name}")
        _compiled.clear()
        clear_compilation_metrics()
        return found

    def soak_gpu(self) -> dict[str, Any]:
        if not torch.cuda.is_initialized():
            return {"card": "none", "reserved": 0}
        return {"card": torch.cuda.get_device_name(), "reserved": torch.cuda.memory_reserved()}

    def soak_plant_compilations(self: Any) -> None:
        routing.build(Target.for_card(90), RouterKind(torch.float16, 990))
        x = torch.ones(3, device=self.device)
        if x.is_cuda:
            _planted[(1,)](x)
        else:
            triton.compile(ASTSource(_planted, {"X": "*fp32"}), GPUTarget("cuda", 90, 32))
        torch.compile(lambda x: x.sin() + 1)(x)

    def soak_plant_nan(self: Any) -> None:
        for name, parameter in self.get_model().named_parameters():
            if name.endswith("w2_channel_scales"):
                parameter.data.fill_(torch.nan)
