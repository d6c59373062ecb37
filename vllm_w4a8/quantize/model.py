"""A transformers model of which only one decoder layer is in memory at a time."""

import copy
import re
from collections import defaultdict
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM

from ..architectures import NAMINGS, Naming
from ..checkpoints.scheme import is_wide_float
from .layer import Arguments, Layer, Reached
from .source import Source
from .structure import check_body, embedding_scale, unfit

_CPU_TOKENS, _GPU_TOKENS = 2**11, 2**14  # in one forward pass
_MOST_SEQUENCES = 256  # in one, because linear attention keeps a large state for each
_ROOTS = ("model.", "model.language_model.", "language_model.model.", "backbone.", "")  # of the decoder


class Model:
    def __init__(self, source: Source, device: torch.device) -> None:
        self.kind = kind = str((source.config.get("text_config") or source.config).get("model_type"))
        if kind not in CONFIG_MAPPING:
            raise ValueError(f"the quantizer does not know {kind!r} models: transformers cannot build them")
        self.source, self.device = source, device
        self.config = AutoConfig.from_pretrained(source.folder, trust_remote_code=False).get_text_config()
        if type(self.config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
            unfit(kind, "they are no decoders")
        tables = (
            (root, f"{root}{name}.weight") for name in ("embed_tokens", "embeddings") for root in _ROOTS
        )
        self._root, self._table = next((pair for pair in tables if pair[1] in source.files), None) or unfit(
            kind, f"{source.folder} has no tensor embed_tokens.weight"
        )
        header = source.headers[self._table]
        self.stored_dtype, self.vocabulary = header.dtype, header.shape[0]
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
        self._embedding_scale = embedding_scale(kind, self._body.get_input_embeddings())
        self.skeletons: list[nn.Module] = list(self._body.layers)  # on the meta device
        self._passes: list[torch.Size] = []
        self._body.layers = nn.ModuleList(_Recorder(skeleton) for skeleton in self.skeletons)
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
            parts = {"down_proj": (down,), "up_proj": (up,)}.get(leaf, (gate, up))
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
        ((_, embedding),) = self.source.read([self._table])
        self._passes = [ids.shape for ids in passes]
        inputs = (embedding[ids].to(self.device, self._dtype) * self._embedding_scale for ids in passes)
        return torch.cat([self._record(x).flatten(0, 1) for x in inputs])

    def _record(self, embeddings: Tensor) -> Tensor:
        """Run the decoder with recorders for its layers. Returns what the first gets."""
        seen: list[Tensor] = []
        for recorder in self._body.layers:
            recorder.seen, recorder.count = seen, len(self.skeletons)
        try:
            with suppress(Reached):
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


class _Recorder(nn.Module):
    """Stands in a layer's place, and keeps its masks and positions. Only a pass's shape changes them."""

    def __init__(self, skeleton: nn.Module) -> None:
        super().__init__()
        # The decoder may read a layer's type, to choose its mask.
        vars(self).update((key, value) for key, value in vars(skeleton).items() if isinstance(value, str))
        self.arguments: dict[torch.Size, Arguments] = {}
        self.seen: list[Tensor] = []  # the inputs of all layers in this pass
        self.count = 0  # of layers

    def forward(self, hidden: Tensor, *positional: Any, **named: Any) -> Tensor:
        self.arguments[hidden.shape[:2]] = positional, named
        self.seen.append(hidden)
        if len(self.seen) == self.count:  # what follows has no weights here
            raise Reached
        return hidden
