"""A transformers model of which only one decoder layer is in memory at a time."""

import copy
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM

from ..architectures import NAMINGS, Naming
from ..checkpoints.scheme import is_wide_float
from .source import Source
from .structure import check_body, embedding_scale, experts_add_up, unfit

_CPU_TOKENS, _GPU_TOKENS = 2**11, 2**14  # in one forward pass
_MOST_SEQUENCES = 256  # in one, because linear attention keeps a large state for each
_CHECKED_TOKENS = 32
_EMBEDDING = re.compile(r"(model\.(?:language_model\.)?|language_model\.model\.|)embed_tokens\.weight")

Arguments = dict[str, Any]  # of a decoder layer, beside its input


class Model:
    def __init__(self, source: Source, device: torch.device) -> None:
        self.kind = kind = str((source.config.get("text_config") or source.config).get("model_type"))
        if kind not in CONFIG_MAPPING:
            raise ValueError(f"the quantizer does not know {kind!r} models: transformers cannot build them")
        self.source, self.device = source, device
        self.config = AutoConfig.from_pretrained(source.folder, trust_remote_code=False).get_text_config()
        if type(self.config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
            unfit(kind, "they are no decoders")
        match = next(filter(None, map(_EMBEDDING.fullmatch, source.files)), None)
        if not match:
            unfit(kind, f"{source.folder} has no tensor embed_tokens.weight")
        self._root = match[1]
        ((_, embedding),) = source.read([f"{self._root}embed_tokens.weight"])
        self.stored_dtype, self.vocabulary = embedding.dtype, len(embedding)
        # Most CPUs multiply 16-bit floats far more slowly.
        self._dtype = torch.float32 if device.type == "cpu" else self.stored_dtype
        try:
            with torch.device("meta"):
                model = AutoModelForCausalLM.from_config(
                    self.config, dtype=self._dtype, attn_implementation="sdpa"
                )
        except ValueError as error:
            unfit(kind, str(error).partition(". ")[0])
        self._body = model.base_model.eval()
        check_body(kind, self._body)
        self._embedding_scale = embedding_scale(kind, self._body.embed_tokens)
        self.skeletons: list[nn.Module] = list(self._body.layers)  # on the meta device
        self._passes: list[torch.Size] = []
        self._body.layers = nn.ModuleList(_Recorder() for _ in self.skeletons)
        if hasattr(self._body, "rotary_emb"):
            self._body.rotary_emb = type(self._body.rotary_emb)(self.config).to(device)
        self._find_naming()

    def _find_naming(self) -> None:
        """The first under which every tensor is there. A missing one should not come to light hours in."""
        faults = []
        for naming in [NAMINGS[self.kind]] if self.kind in NAMINGS else [Naming(), *NAMINGS.values()]:
            self.architecture = naming
            try:
                for index, skeleton in enumerate(self.skeletons):
                    for name in skeleton.state_dict():
                        self.keys(index, name)
                return
            except ValueError as error:
                faults.append(error)
        raise faults[0]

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
        inputs = (embedding[ids].to(self.device, self._dtype) * self._embedding_scale for ids in passes)
        return torch.cat([self._record(x).flatten(0, 1) for x in inputs])

    def _record(self, embeddings: Tensor) -> Tensor:
        """Run the decoder with recorders for its layers. Returns what the first gets."""
        seen: list[Tensor] = []
        for recorder in self._body.layers:
            recorder.seen, recorder.count = seen, len(self.skeletons)
        try:
            with suppress(_Reached):
                self._body(inputs_embeds=embeddings, use_cache=False)
        except (NotImplementedError, RuntimeError, TypeError, ValueError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            unfit(self.kind, f"their layers do not run one at a time ({error!r:.200})")
        if len(seen) != len(self.skeletons) or any(
            x is not seen[0] or x.shape != embeddings.shape for x in seen
        ):
            unfit(self.kind, "each layer does not simply get the output of the one before")
        return seen[0]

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
                if tensor.shape != places[key].shape or not is_wide_float(tensor.dtype):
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

    def adds_its_experts(self, name: str) -> bool:
        """Whether `advance_without` holds for this layer, going by the first forward pass."""
        tokens = self.hidden[: self._passes[0][0].numel()]
        whole, without = (Layer(self.module, tokens.clone(), self._passes[:1]) for _ in range(2))
        whole.advance()
        calls = tuple(part[:_CHECKED_TOKENS] for part in without.advance_without(name))
        outputs = (layer.hidden[:_CHECKED_TOKENS] for layer in (without, whole))
        return experts_add_up(self.module.get_submodule(name), calls, *outputs)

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
        self.seen: list[Tensor] = []  # the inputs of all layers in this pass
        self.count = 0  # of layers

    def forward(self, hidden: Tensor, **arguments: Any) -> Tensor:
        self.arguments[hidden.shape[:2]] = arguments
        self.seen.append(hidden)
        if len(self.seen) == self.count:  # what follows has no weights here
            raise _Reached
        return hidden
