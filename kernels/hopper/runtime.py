"""Compiles the CUDA sources beside this file with NVRTC, and launches them."""

import ctypes
import hashlib
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver, nvrtc
from torch import Tensor
from triton.runtime.cache import get_cache_manager

from .. import replay

_FOLDER = Path(__file__).parent
# Without contraction, a result does not depend on how the compiler treats one tile width or another.
_OPTIONS = ("--gpu-architecture=sm_90a", "--std=c++17", "--fmad=false", "--ptxas-options=--warn-on-spills")


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status != 0:
        raise RuntimeError(f"CUDA reports {status.name} for a Hopper kernel of w4a8_moe")
    return values[0] if len(values) == 1 else values


def compile_source(name: str, macros: Mapping[str, int], generated: Mapping[str, str]) -> tuple[bytes, str]:
    """The machine code and the compiler's warnings. They are kept in Triton's cache folder."""
    source = (_FOLDER / name).read_text()
    headers = {path.name: path.read_text() for path in sorted(_FOLDER.glob("*.cuh"))} | dict(generated)
    options = [*_OPTIONS, *(f"-D{key}={int(value)}" for key, value in macros.items())]
    identity = repr((source, headers, options, _checked(nvrtc.nvrtcVersion())))
    cache = get_cache_manager(hashlib.sha256(identity.encode()).hexdigest())
    if (code_file := cache.get_file("code.cubin")) and (log_file := cache.get_file("log.txt")):
        return Path(code_file).read_bytes(), Path(log_file).read_text()

    texts, names = [text.encode() for text in headers.values()], [key.encode() for key in headers]
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), name.encode(), len(headers), texts, names))
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
    raw_log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
    _checked(nvrtc.nvrtcGetProgramLog(program, raw_log))
    log = raw_log.decode().strip("\0 \n")
    if status != 0:
        raise RuntimeError(
            f'NVRTC cannot compile {name}; the option "kernels": "triton" needs no NVRTC.\n{log}'
        )
    code = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
    _checked(nvrtc.nvrtcGetCUBIN(program, code))
    _checked(nvrtc.nvrtcDestroyProgram(program))
    cache.put(log, "log.txt", binary=False)
    cache.put(bytes(code), "code.cubin")
    return bytes(code), log


class Kernel:
    """A kernel on the current device. Its one argument is a struct of pointers, then 32-bit integers."""

    def __init__(self, code: bytes, name: str, shared_bytes: int = 0) -> None:
        module = _checked(driver.cuModuleLoadData(code))
        self.function = _checked(driver.cuModuleGetFunction(module, name.encode()))
        self.shared_bytes = shared_bytes
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(driver.cuFuncSetAttribute(self.function, limit, shared_bytes))
        overlap = driver.CUlaunchAttribute()
        overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        self.attributes = [overlap]
        self.device_index = torch.cuda.current_device()

    def keep_room(self) -> None:
        """Have the multiprocessor set up all its shared memory, so that the next kernel fits beside ours."""
        share = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
        _checked(driver.cuFuncSetAttribute(self.function, share, 100))

    def launch(
        self,
        blocks: int,
        threads: int,
        pointers: Sequence[Tensor | None],
        numbers: Sequence[int],
        shared_bytes: int | None = None,
    ) -> None:
        """Start on the current stream, without waiting for its last kernel; see `await_predecessor`."""
        pack = struct.Struct(f"{len(pointers)}Q{len(numbers)}i0Q").pack
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
        config.sharedMemBytes = self.shared_bytes if shared_bytes is None else shared_bytes
        config.hStream = driver.CUstream(replay.current_stream(self.device_index))
        config.attrs, config.numAttrs = self.attributes, 1

        def start(addresses: list[int]) -> None:
            argument = ctypes.c_char_p(pack(*addresses, *numbers))
            _checked(driver.cuLaunchKernelEx(config, self.function, ctypes.addressof(argument), 0))

        start([0 if tensor is None else tensor.data_ptr() for tensor in pointers])
        replay.note(start, pointers)
