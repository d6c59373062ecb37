"""Runs one decoder layer on the calibration tokens, whole or in part."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from .structure import experts_add_up

_CHECKED_TOKENS = 32

Arguments = tuple[tuple[Any, ...], dict[str, Any]]  # of a decoder layer, beside its input
Calls = tuple[Tensor, Tensor, Tensor]  # routed experts' inputs [T, K], ids and gains [T, top_k]


class Layer:
    """One decoder layer and the calibration tokens [T, hidden] as they reach it."""

    def __init__(self, module: nn.Module, hidden: Tensor, passes: list[tuple[torch.Size, Arguments]]) -> None:
        self.module, self.hidden, self._passes = module, hidden, passes

    def _inputs(self, hidden: Tensor) -> Iterator[tuple[Tensor, Arguments]]:
        parts = hidden.split([shape.numel() for shape, _ in self._passes])
        for part, (shape, arguments) in zip(parts, self._passes, strict=True):
            yield part.view(*shape, -1), arguments

    def _arguments_of(self, name: str) -> Iterator[tuple[Tensor, ...]]:
        """A module's, in each forward pass. The layer runs only as far as that module."""
        seen: list[tuple[Tensor, ...]] = []

        def stop(module: nn.Module, arguments: tuple[Tensor, ...]) -> None:
            seen.append(arguments)
            raise Reached

        with self.module.get_submodule(name).register_forward_pre_hook(stop):
            for x, (positional, named) in self._inputs(self.hidden):
                with suppress(Reached):
                    self.module(x, *positional, **named)
                yield seen.pop()

    def inputs_of(self, name: str) -> Iterator[Tensor]:
        """A linear's input [T, K] in each forward pass."""
        return (arguments[0].flatten(0, -2) for arguments in self._arguments_of(name))

    def advance(self, hidden: Tensor | None = None) -> None:
        """Replace the tokens, or others of the same shape, by the layer's output."""
        for x, (positional, named) in self._inputs(self.hidden if hidden is None else hidden):
            x.copy_(self.module(x, *positional, **named))

    def adds_its_experts(self, name: str) -> bool:
        """Whether `advance_without` holds for this layer, going by the first forward pass."""
        tokens = self.hidden[: self._passes[0][0].numel()]
        whole, without = (Layer(self.module, tokens.clone(), self._passes[:1]) for _ in range(2))
        whole.advance()
        calls = tuple(part[:_CHECKED_TOKENS] for part in without.advance_without(name))
        outputs = (layer.hidden[:_CHECKED_TOKENS] for layer in (without, whole))
        return experts_add_up(self.module.get_submodule(name), calls, *outputs)

    def advance_without(self, name: str) -> Calls:
        """Advance with the routed experts left out.

        The layer's true output is then the tokens plus each chosen expert's output times its gain.
        """
        with self._replaced(name, None) as stand_in:
            self.advance()
        x, ids, weights = (torch.cat(parts) for parts in zip(*stand_in.calls, strict=True))
        return x, ids, weights.float() * getattr(self.module, "residual_multiplier", 1.0)

    def run_experts(self, name: str) -> tuple[Calls, Tensor] | None:
        """What the routed experts get, and their output. None if we would compute another."""
        experts, calls = self.module.get_submodule(name), list(self._arguments_of(name))
        output = torch.cat([experts(*call) for call in calls])
        x, ids, weights = (torch.cat(parts) for parts in zip(*calls, strict=True))
        *checked, whole = (part[:_CHECKED_TOKENS] for part in (x, ids, weights, output))
        if not experts_add_up(experts, tuple(checked), torch.zeros_like(whole), whole):
            return None
        return (x, ids, weights.float()), output

    def advance_with(self, name: str, output: Tensor) -> None:
        """Advance as if the routed experts gave `output` [T, K]."""
        with self._replaced(name, iter(output.split([shape.numel() for shape, _ in self._passes]))):
            self.advance()

    @contextmanager
    def _replaced(self, name: str, outputs: Iterator[Tensor] | None) -> Iterator["_StandIn"]:
        experts, stand_in = self.module.get_submodule(name), _StandIn(outputs)
        self.module.set_submodule(name, stand_in)
        yield stand_in
        self.module.set_submodule(name, experts)


class _StandIn(nn.Module):
    """For routed experts. It gives the next of its outputs, or zeros."""

    def __init__(self, outputs: Iterator[Tensor] | None) -> None:
        super().__init__()
        self.calls: list[Calls] = []
        self._outputs = outputs

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        self.calls.append((x, ids, weights))
        return next(self._outputs) if self._outputs else torch.zeros_like(x)


class Reached(Exception):
    """Ends a forward pass that has got as far as is needed."""
