"""Registers ops that are opaque to torch.compile, as `torch.ops.w4a8`."""

from collections.abc import Callable

import torch

_LIBRARY = torch.library.Library("w4a8", "FRAGMENT")


def register(name: str, run: Callable[..., object], fake: Callable[..., object]) -> None:
    # Not `torch.library.custom_op`, whose wrappers cost more than a decode kernel takes to run.
    _LIBRARY.define(name + torch.library.infer_schema(run, mutates_args=()))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"w4a8::{name}", fake, lib=_LIBRARY)
