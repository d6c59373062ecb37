"""Who answers vLLM while it builds a model. It asks the config, which a draft may share with its target."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol

from torch import nn


class Builder(Protocol):
    def method_for(self, layer: nn.Module, name: str, declared: dict[str, Any] | None) -> Any:
        """The layer's quantization method. `declared` is the `quantization_config` that it was built with."""

    def rename(self, rename: Callable[[str], str | None]) -> None:
        """Learn what the model calls the checkpoint's tensors."""


current: ContextVar[Builder | None] = ContextVar("builder", default=None)


@contextmanager
def answered_by(builder: Builder) -> Iterator[None]:
    token = current.set(builder)
    try:
        yield
    finally:
        current.reset(token)
