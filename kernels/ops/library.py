"""Registers ops that are opaque to torch.compile, as `torch.ops.w4a8`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_LIBRARY = torch.library.Library("w4a8", "FRAGMENT")


def register(name: str, run: Callable[..., object], fake: Callable[..., object]) -> Callable[..., Any]:
    """Returns the op's `caller`."""
    # Not `torch.library.custom_op`, whose wrappers cost more than a decode kernel takes to run.
    _LIBRARY.define(name + torch.library.infer_schema(run, mutates_args=()))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"w4a8::{name}", fake, lib=_LIBRARY)
    return caller(name, run)


def caller(name: str, run: Callable[..., object]) -> Callable[..., Any]:
    """Calls a registered op. On a GPU it skips the dispatcher, unless it is traced or profiled."""
    op = getattr(torch.ops.w4a8, name)

    def call(x: Tensor, *rest: object) -> Any:
        watched = torch.compiler.is_compiling() or torch.autograd._profiler_enabled()
        return run(x, *rest) if not watched and type(x) is Tensor and x.is_cuda else op(x, *rest)

    return call
