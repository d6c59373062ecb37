"""A transformers model of which only one decoder layer is in memory at a time."""

import copy
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

from .architectures import ARCHITECTURES
from .source import Source

_CPU_TOKENS, _GPU_TOKENS = 2**11, 2**14  # in one forward pass
_MOST_SEQUENCES = 256  # in one, because linear attention keeps a large state for each
_EMBEDDING = re.compile(r"(model\.(?:language_model\.)?|language_model\.model\.)embed_tokens\.weight")

Arguments = dict[str, Any]  # of a decoder layer, beside its input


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
        self._passes: list[torch.Size] = []
        self._body.layers = nn.ModuleList(_Recorder() for _ in self.skeletons)
        self._body.norm = nn.Identity()
        self._body.rotary_emb = type(self._body.rotary_emb)(self.config).to(device)
        for index in range(len(self.skeletons)):  # a missing tensor should not come to light hours in
            for name in self.skeletons[index].state_dict():
                self.keys(index, name)

    def prefix(self, index: int) -> str:
        return f"{self._root}layers.{index}."

    def outside_layers(self) -> dict[str, list[str]]:
        """The tensors that are only copied. An extra layer's are under its prefix, and the rest under ""."""
        ours, keys = {self.prefix(index) for index in range(len(self.skeletons))}, defaultdict(list)
        for key in sorted(self.source.files):
            prefix = match[0] if (match := re.match(r".*?layers\.\d+\.", key)) else ""
            if prefix not in ours:
                keys[prefix].append(key)
        return keys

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

    def embed(self, *groups: Tensor) -> Tensor:
        """The first layer's input [T, hidden], for groups of token ids [sequences, length].

        It also divides them into forward passes, and records the layers' other arguments for those.
        """
        budget = _CPU_TOKENS if self.device.type == "cpu" else _GPU_TOKENS
        sizes = (min(max(1, budget // group.shape[1]), _MOST_SEQUENCES) for group in groups)
        passes = [
            ids for group, size in zip(groups, sizes, strict=True) for ids in group.split(size) if len(ids)
        ]
        if (largest := max(ids.max() for ids in passes)) >= self.vocabulary:
            raise ValueError(f"the tokenizer gives token {largest}, and the model has {self.vocabulary}")
        ((_, embedding),) = self.source.read([f"{self._root}embed_tokens.weight"])
        self._passes = [ids.shape for ids in passes]
        inputs = (embedding[ids].to(self.device, self._dtype) for ids in passes)
        return torch.cat(
            [self._body(inputs_embeds=x, use_cache=False).last_hidden_state.flatten(0, 1) for x in inputs]
        )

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
        arguments = self._body.layers[index].arguments
        return Layer(module, hidden, [(shape, arguments[shape]) for shape in self._passes])


class Layer:
    """One decoder layer and the calibration tokens [T, hidden] as they reach it."""

    def __init__(self, module: nn.Module, hidden: Tensor, passes: list[tuple[torch.Size, Arguments]]) -> None:
        self.module, self.hidden, self._passes = module, hidden, passes

    def _inputs(self, hidden: Tensor) -> Iterator[tuple[Tensor, Arguments]]:
        parts = hidden.split([shape.numel() for shape, _ in self._passes])
        for part, (shape, arguments) in zip(parts, self._passes, strict=True):
            yield part.view(*shape, -1), arguments

    def inputs_of(self, name: str) -> Iterator[Tensor]:
        """A linear's input [T, K] in each forward pass. The layer runs only as far as that linear."""
        seen: list[Tensor] = []

        def stop(module: nn.Module, arguments: tuple[Tensor, ...]) -> None:
            seen.append(arguments[0].flatten(0, -2))
            raise _Reached

        with self.module.get_submodule(name).register_forward_pre_hook(stop):
            for x, arguments in self._inputs(self.hidden):
                with suppress(_Reached):
                    self.module(x, **arguments)
                yield seen.pop()

    def advance(self, hidden: Tensor | None = None) -> None:
        """Replace the tokens, or others of the same shape, by the layer's output."""
        for x, arguments in self._inputs(self.hidden if hidden is None else hidden):
            x.copy_(self.module(x, **arguments))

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
    """Stands in a layer's place, and keeps its masks and positions. Only a pass's shape changes them."""

    def __init__(self) -> None:
        super().__init__()
        self.arguments: dict[torch.Size, Arguments] = {}

    def forward(self, hidden: Tensor, **arguments: Any) -> Tensor:
        self.arguments[hidden.shape[:2]] = arguments
        return hidden
