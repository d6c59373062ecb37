"""Sends the launches of CUDA kernels on CPU tensors to the interpreter."""

from vllm_w4a8.kernels.cuda import gemm
from vllm_w4a8.kernels.runtime import launch_cache, nvrtc

from . import machine


def _load(kernel, binary, name, shared_bytes=0):
    assert shared_bytes <= binary.target.shared_bytes
    kernel.program, kernel.shared_bytes = machine.Program(binary.ptx, name), shared_bytes


def _launch(kernel, params, *, blocks, threads, shared_bytes=None):
    count, head, tail = nvrtc._layout(type(params))
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in params[:count]]
    shared_bytes = kernel.shared_bytes if shared_bytes is None else shared_bytes
    assert shared_bytes <= kernel.shared_bytes
    machine.launch(
        kernel.program,
        head.pack(*addresses) + tail.pack(*params[count:]),
        [launch_cache._span(tensor) for tensor in params[:count]],
        blocks=blocks,
        threads=threads,
        shared_bytes=shared_bytes,
    )
    launch_cache.note(None, ())


def install(monkeypatch):
    monkeypatch.setattr(nvrtc.Kernel, "__init__", _load)
    monkeypatch.setattr(nvrtc.Kernel, "launch", _launch)
    monkeypatch.setattr(nvrtc.Kernel, "prefer_shared_memory", lambda kernel: None)
    monkeypatch.setattr(gemm, "load", lambda *given: None)  # a tile then compiles only if it runs
