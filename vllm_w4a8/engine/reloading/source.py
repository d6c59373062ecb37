"""The folder or repository that a reload reads. vLLM does not look at its config."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

from vllm.config import ModelConfig, VllmConfig

from ...checkpoints.checkpoint import Checkpoint, packed_modules
from ...checkpoints.headers import read_json
from ...compat.files import find_declared, find_headers
from ...compat.meta import Blueprint
from ...errors import NAME, RESTART, brief, damaged, listed
from ...layers.smoothed_lora import check_same_smoothing, smoothing_of
from ...loading.stream import Stream, Tensors
from ...planning.plan import Plan, plan_checkpoint, plan_layer

_PLACE = ("model", "revision", "model_weights")  # what vLLM overwrites when it is given a `weights_path`
# Fields of `config.json` that change what a model computes, and none of its tensors' shapes.
_ARITHMETIC = (
    *("model_type", "hidden_act", "rms_norm_eps", "layer_norm_eps", "tie_word_embeddings"),
    *("rope_theta", "rope_scaling", "rope_parameters", "num_attention_heads"),
    *("num_experts_per_tok", "norm_topk_prob", "routed_scaling_factor", "scoring_func"),
)


def is_from_files(weights: Tensors) -> bool:
    """Whether this is the generator of one of vLLM's loaders. Those from a trainer have no source."""
    return getattr(weights, "__name__", None) == "get_all_weights"


class ReloadSource:
    """Two formats can have the same tensors, and a folder can be overwritten, so each reload is planned."""

    def __init__(self, config: VllmConfig, blueprint: Blueprint, stream: Stream) -> None:
        self.load_config, self.blueprint, self.stream = config.load_config, blueprint, stream
        draft = config.speculative_config.draft_model_config if config.speculative_config else None
        self.model_config = draft if draft and blueprint.is_draft else config.model_config
        self.place = _place_of(self.model_config)
        self.first_declared = find_declared(
            self.model_config, self.load_config, stream.plan.checkpoint.headers
        )
        # The same, unless the user has corrected it: by `hf_overrides` or `hf_config_path`.
        self.understood = stream.plan.checkpoint.declared
        self.has_lora = config.lora_config is not None
        self.smoothing = smoothing_of(self.model_config) if self.has_lora else None
        self.arithmetic = _arithmetic_of(self.place["model"])
        self.latest = stream.plan  # so that a folder that was checked is not planned again
        self.checked = False  # the headers showed that what is being read lacks nothing
        self.kept = self.place, stream.plan  # of the last load that finished here
        self.settled = self.kept  # of the last that finished on every rank

    def check(self, path: str | None) -> None:
        """Raise for all that the headers show to be wrong with `reload_weights(weights_path=path)`."""
        model = copy.copy(self.model_config)
        if path is not None:
            model.model, model.revision, model.model_weights = path, None, ""
        self._plan(model, from_files=True)

    def open(self, from_files: bool) -> None:
        """Before the first tensor is read."""
        self.stream.plan = plan = self._plan(self.model_config, from_files)
        self.place = _place_of(self.model_config)
        self.checked = not plan.doubt and "://" not in self.model_config.model

    def keep(self) -> None:
        self.kept = self.place, self.stream.plan

    def go_back(self, earlier: tuple[dict[str, Any], Plan]) -> None:
        """A place that failed is not remembered: ranks would differ in what they reload by default."""
        self.place, self.stream.plan = self.kept = earlier
        vars(self.model_config).update(self.place)

    def _plan(self, model: ModelConfig, from_files: bool) -> Plan:
        moved = _place_of(model) != self.place
        pinned = model.revision and not Path(model.model).is_dir()
        # Only vLLM's loader reads object storage.
        if (moved or (from_files and not pinned)) and "://" not in model.model:
            self.latest = self._replan(model, self.stream.plan)
            return self.latest
        return self.stream.plan

    def _replan(self, model: ModelConfig, old: Plan) -> Plan:
        for field, value in _arithmetic_of(model.model).items():
            if (first := self.arithmetic.get(field, value)) != value:
                raise ValueError(
                    f"{NAME}: {model.model} has {field} {brief(value)}, "
                    f"and the engine started with {brief(first)}. {RESTART}"
                )
        if self.has_lora:
            check_same_smoothing(self.smoothing, model)
        headers = find_headers(model, self.load_config, download=True)
        declared = find_declared(model, self.load_config, headers)
        if declared in (None, self.first_declared):
            declared = self.understood if declared or packed_modules(headers) else None
        for known in old, self.latest:
            if (declared, headers) == (known.checkpoint.declared, known.checkpoint.headers):
                return known
        checkpoint = Checkpoint(declared, headers)
        new = plan_checkpoint(self.blueprint, checkpoint, old.request)
        layers = {}
        for key, layer in old.layers.items():
            layers[key] = new.layers.get(key) or plan_layer(layer.info, checkpoint, new.request)
            if layers[key].scheme != layer.scheme:
                module = next(iter(layers[key].info.modules), layer.info.name)
                raise ValueError(
                    f"{NAME}: {model.model} stores {module} otherwise than the first checkpoint. {RESTART}"
                )
        # Where the model cannot be asked what it needs, the last checkpoint says.
        if (
            new.doubt
            and self.blueprint.tracks
            and (missing := old.checkpoint.headers.keys() - headers.keys())
        ):
            damaged(f"{model.model} lacks {listed(sorted(missing))}")
        return replace(new, layers=layers)


def _place_of(model: ModelConfig) -> dict[str, Any]:
    return {field: getattr(model, field) for field in _PLACE}


def _arithmetic_of(model: str) -> dict[str, Any]:
    """Of a local folder, as it is written. A field that only one of two configs has may be a default."""
    path = Path(model, "config.json")
    config = read_json(path) if path.is_file() else {}
    fields = config | (config.get("text_config") or {})
    fields = (fields.get("rope_parameters") or {}) | fields  # where transformers 5 keeps `rope_theta`
    return {field: fields[field] for field in _ARITHMETIC if field in fields}
