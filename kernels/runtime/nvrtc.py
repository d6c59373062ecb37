"""Compiles the sources in `cuda/` with NVRTC, and launches them.

A kernel's one argument is `struct Params`: pointers, then 32-bit integers. Its launcher has a NamedTuple
with the same fields, and the source does not compile unless their names, offsets and sizes agree.
"""

import ctypes
import functools
import hashlib
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver, nvrtc
from triton.runtime.cache import get_cache_manager

from . import device as cards
from . import launch_cache

_FOLDER = Path(__file__).parents[1] / "cuda"
# Without contraction, a result does not depend on how the compiler treats one tile height or another.
_OPTIONS = ("--std=c++17", "--fmad=false", "--ptxas-options=--warn-on-spills")


class Target(NamedTuple):
    """A GPU generation, as the compiler and the launchers must know it."""

    capability: int  # whose instructions and shared memory the code may use
    architecture: str  # of the machine code

    @classmethod
    def for_card(cls, capability: int, real: int | None = None) -> "Target":
        """`real` is the card that is to run the code, if that is another."""
        return cls(capability, "sm_90a" if capability == 90 else f"sm_{real or capability}")

    @classmethod
    @functools.cache
    def of(cls, device: torch.device) -> "Target":
        return cls.for_card(cards.card(device).capability, cards.real_capability(device))

    @property
    def shared_bytes(self) -> int:
        return cards.shared_bytes(self.capability)


class Binary(NamedTuple):
    cubin: bytes
    warnings: str
    ptx: str
    target: Target


@functools.cache
def _layout(params: type[tuple[Any, ...]]) -> tuple[int, struct.Struct, struct.Struct]:
    """The number of pointers, their part of the struct, and the rest of it with its padding."""
    count = sum(kind not in (int, bool) for kind in params.__annotations__.values())
    return count, struct.Struct(f"{count}Q"), struct.Struct(f"{len(params.__annotations__) - count}i0Q")


def _layout_asserts(params: type[tuple[Any, ...]]) -> str:
    pointers, head, tail = _layout(params)
    lines = [
        f'static_assert(sizeof(Params) == {head.size + tail.size}, "Params differs from its launcher\'s");'
    ]
    offset = 0
    for index, name in enumerate(params.__annotations__):
        size = 8 if index < pointers else 4
        # NVRTC has no `offsetof`; this is what its front end would expand that to.
        agrees = f"size_t(__INTADDR__(&((Params*)0)->{name})) == {offset} && sizeof(Params::{name}) == {size}"
        lines.append(f'static_assert({agrees}, "Params::{name} differs from its launcher\'s");')
        offset += size
    return "\n".join(lines)


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status != 0:
        raise RuntimeError(f"CUDA reports {status.name} for a kernel of w4a8_moe")
    return values[0] if len(values) == 1 else values


def _output(program: Any, kind: str) -> bytes:
    room = bytearray(_checked(getattr(nvrtc, f"nvrtcGet{kind}Size")(program)))
    _checked(getattr(nvrtc, f"nvrtcGet{kind}")(program, room))
    return bytes(room)


def compile_source(
    name: str,
    target: Target,
    params: type[tuple[Any, ...]],
    macros: Mapping[str, float],
    generated: Mapping[str, str] | None = None,
) -> Binary:
    """Sources and headers are named from `cuda/`. The result is kept in Triton's cache folder."""
    source = (_FOLDER / name).read_text() + _layout_asserts(params)
    headers = {
        path.relative_to(_FOLDER).as_posix(): path.read_text() for path in sorted(_FOLDER.rglob("*.cuh"))
    }
    headers |= generated or {}
    options = [f"--gpu-architecture={target.architecture}", f"-DARCH={target.capability}", *_OPTIONS]
    options += [f"-D{key}={f'{x!r}f' if isinstance(x, float) else int(x)}" for key, x in macros.items()]
    identity = repr((source, headers, options, _checked(nvrtc.nvrtcVersion())))
    cache = get_cache_manager(hashlib.sha256(identity.encode()).hexdigest())
    found = [Path(path) for path in map(cache.get_file, ("code.cubin", "log.txt", "code.ptx")) if path]
    if len(found) == 3:
        return Binary(found[0].read_bytes(), found[1].read_text(), found[2].read_text(), target)

    texts, names = [text.encode() for text in headers.values()], [key.encode() for key in headers]
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), name.encode(), len(headers), texts, names))
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
    log = _output(program, "ProgramLog").decode().strip("\0 \n")
    if status != 0:
        raise RuntimeError(
            f'NVRTC cannot compile {name}; the option "kernels": "triton" needs no NVRTC.\n{log}'
        )
    code, ptx = _output(program, "CUBIN"), _output(program, "PTX").decode().rstrip("\0")
    _checked(nvrtc.nvrtcDestroyProgram(program))
    cache.put(log, "log.txt", binary=False)
    cache.put(ptx, "code.ptx", binary=False)
    cache.put(code, "code.cubin")
    return Binary(code, log, ptx, target)


class Kernel:
    """A kernel on the current device."""

    def __init__(self, binary: Binary, name: str, shared_bytes: int = 0) -> None:
        module = _checked(driver.cuModuleLoadData(binary.cubin))
        self.function = _checked(driver.cuModuleGetFunction(module, name.encode()))
        self.shared_bytes = shared_bytes
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(driver.cuFuncSetAttribute(self.function, limit, shared_bytes))
        pdl = driver.CUlaunchAttribute()
        pdl.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        pdl.value.programmaticStreamSerializationAllowed = 1
        self.attributes = [pdl] if binary.target.capability >= 90 else []
        self.device_index = torch.cuda.current_device()

    def prefer_shared_memory(self) -> None:
        """Have the multiprocessor set up all its shared memory, so that the next kernel fits beside ours."""
        share = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
        _checked(driver.cuFuncSetAttribute(self.function, share, 100))

    def launch(
        self, params: tuple[Any, ...], *, blocks: int, threads: int, shared_bytes: int | None = None
    ) -> None:
        """Start on the current stream. With PDL that does not wait for its last kernel; see `pdl_wait`."""
        count, head, tail = _layout(type(params))
        pointers, pack, integers, function = (
            params[:count],
            head.pack,
            tail.pack(*params[count:]),
            self.function,
        )
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
        config.sharedMemBytes = self.shared_bytes if shared_bytes is None else shared_bytes
        config.hStream = driver.CUstream(launch_cache.current_stream(self.device_index))
        if self.attributes:
            config.attrs, config.numAttrs = self.attributes, len(self.attributes)

        def start(addresses: Sequence[int]) -> None:
            argument = ctypes.c_char_p(pack(*addresses) + integers)
            result = driver.cuLaunchKernelEx(config, function, ctypes.addressof(argument), 0)
            if result[0] != 0:  # tested here first, because every replay passes this way
                _checked(result)

        start([0 if tensor is None else tensor.data_ptr() for tensor in pointers])
        launch_cache.note(start, pointers)
