"""A transformers model of which only one decoder layer is in memory at a time."""

import copy
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

from .architectures import ARCHITECTURES
from .source import Source

_CPU_TOKENS, _GPU_TOKENS = 2**11, 2**14  # in one forward pass
_EMBEDDING = re.compile(r"(model\.(?:language_model\.)?|language_model\.model\.)embed_tokens\.weight")


class Model:
    def __init__(self, source: Source, device: torch.device) -> None:
        kind = (source.config.get("text_config") or source.config).get("model_type")
        if kind not in ARCHITECTURES:
            raise ValueError(f"the quantizer does not know {kind!r} models, only {', '.join(ARCHITECTURES)}")
        self.source, self.device, self.architecture = source, device, ARCHITECTURES[kind]
        match = next(filter(None, map(_EMBEDDING.fullmatch, source.files)), None)
        self._root = match[1] if match else "model."
        ((_, embedding),) = source.read([f"{self._root}embed_tokens.weight"])
        self.stored_dtype, self.vocabulary = embedding.dtype, len(embedding)
        # Most CPUs multiply 16-bit floats far more slowly.
        self._dtype = torch.float32 if device.type == "cpu" else self.stored_dtype
        self.config = AutoConfig.from_pretrained(source.folder, trust_remote_code=False).get_text_config()
        with torch.device("meta"):
            self._body = AutoModelForCausalLM.from_config(
                self.config, dtype=self._dtype, attn_implementation="sdpa"
            ).model.eval()
        self.skeletons: list[nn.Module] = list(self._body.layers)  # on the meta device
        self._body.layers = nn.ModuleList(_Recorder() for _ in self.skeletons)
        self._body.norm = nn.Identity()
        self._body.rotary_emb = type(self._body.rotary_emb)(self.config).to(device)
        for index in range(len(self.skeletons)):  # a missing tensor should not come to light hours in
            for name in self.skeletons[index].state_dict():
                self.keys(index, name)

    def prefix(self, index: int) -> str:
        return f"{self._root}layers.{index}."

    def keys(self, index: int, name: str) -> list[str]:
        """The stored tensors that make up a parameter: one, unless experts are stored one by one."""
        prefix, stored = self.prefix(index), self.architecture.stored
        for key in (prefix + stored(name), prefix + name):
            if key in self.source.files:
                return [key]
        keys = [prefix + stored(name)]
        module, _, leaf = name.rpartition(".")
        if module.endswith("experts"):
            gate, up, down = self.architecture.projections
            count = len(self.skeletons[index].get_parameter(name))
            parts = (down,) if leaf == "down_proj" else (gate, up)
            keys = [f"{prefix}{stored(module)}.{e}.{part}.weight" for e in range(count) for part in parts]
        if missing := [key for key in keys if key not in self.source.files]:
            raise ValueError(f"{self.source.folder} has no tensor {missing[0]}")
        return keys

    def embed(self, windows: Tensor) -> Tensor:
        """The first layer's input [samples, length, hidden]. It also records the layers' other arguments."""
        if windows.max() >= self.vocabulary:
            raise ValueError(
                f"the tokenizer gives token {windows.max()}, and the model has {self.vocabulary}"
            )
        ((_, embedding),) = self.source.read([f"{self._root}embed_tokens.weight"])
        hidden = torch.empty(*windows.shape, embedding.shape[1], dtype=self._dtype, device=self.device)
        for ids, out in zip(_passes(windows, self.device), _passes(hidden, self.device), strict=True):
            out.copy_(self._body(inputs_embeds=embedding[ids].to(out), use_cache=False).last_hidden_state)
        return hidden

    def load(self, index: int, hidden: Tensor) -> "Layer":
        module = copy.deepcopy(self.skeletons[index]).to_empty(device=self.device)
        for name, parameter in module.state_dict().items():
            keys = self.keys(index, name)
            parts = (
                parameter.view(len(keys), -1, parameter.shape[-1])
                if ".experts.0." in keys[0]
                else [parameter]
            )
            places = dict(zip(keys, parts, strict=True))
            for key, tensor in self.source.read(keys):
                if tensor.shape != places[key].shape or not tensor.is_floating_point():
                    raise ValueError(
                        f"{key} is {tensor.dtype} {list(tensor.shape)}, "
                        f"but the model's config gives floats {list(places[key].shape)}"
                    )
                places[key].copy_(tensor)
            if not torch.stack(parameter.aminmax()).isfinite().all():
                key = next(key for key, part in places.items() if not part.isfinite().all())
                raise ValueError(f"{key} holds NaN or infinity")
        return Layer(module, hidden, self._body.layers[index].arguments)


class Layer:
    """One decoder layer and the calibration tokens as they reach it."""

    def __init__(self, module: nn.Module, hidden: Tensor, arguments: dict[int, dict[str, Any]]) -> None:
        self.module, self.hidden, self._arguments = module, hidden, arguments

    def inputs_of(self, name: str) -> Iterator[Tensor]:
        """A linear's input [T, K] in each forward pass. The layer runs only as far as that linear."""
        seen: list[Tensor] = []

        def stop(module: nn.Module, arguments: tuple[Tensor, ...]) -> None:
            seen.append(arguments[0].flatten(0, -2))
            raise _Reached

        with self.module.get_submodule(name).register_forward_pre_hook(stop):
            for x in _passes(self.hidden, self.hidden.device):
                with suppress(_Reached):
                    self.module(x, **self._arguments[len(x)])
                yield seen.pop()

    def advance(self, hidden: Tensor | None = None) -> None:
        """Replace the tokens, or others of the same shape, by the layer's output."""
        for x in _passes(self.hidden if hidden is None else hidden, self.hidden.device):
            x.copy_(self.module(x, **self._arguments[len(x)]))

    def advance_without(self, name: str) -> tuple[Tensor, Tensor, Tensor]:
        """Advance with the routed experts left out. Returns their inputs [T, K], ids and gains [T, top_k].

        The layer's true output is then the tokens plus each chosen expert's output times its gain.
        """
        experts, absent = self.module.get_submodule(name), _AbsentExperts()
        self.module.set_submodule(name, absent)
        self.advance()
        self.module.set_submodule(name, experts)
        x, ids, weights = (torch.cat(parts) for parts in zip(*absent.calls, strict=True))
        return x, ids, weights.float() * getattr(self.module, "residual_multiplier", 1.0)


class _AbsentExperts(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Tensor, Tensor, Tensor]] = []

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        self.calls.append((x, ids, weights))
        return torch.zeros_like(x)


class _Reached(Exception):
    pass


class _Recorder(nn.Module):
    """Stands in a layer's place, and keeps its masks and positions. Only the batch size changes them."""

    def __init__(self) -> None:
        super().__init__()
        self.arguments: dict[int, dict[str, Any]] = {}

    def forward(self, hidden: Tensor, **arguments: Any) -> Tensor:
        self.arguments[len(hidden)] = arguments
        return hidden


def _passes(windows: Tensor, device: torch.device) -> tuple[Tensor, ...]:
    return windows.split(max(1, (_CPU_TOKENS if device.type == "cpu" else _GPU_TOKENS) // windows.shape[1]))
