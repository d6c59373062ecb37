"""The folder or repository that a reload reads. vLLM does not look at its config."""

import copy
from pathlib import Path
from typing import Any

from vllm.config import ModelConfig, VllmConfig

from .checkpoints.checkpoint import Checkpoint
from .checkpoints.config_files import declared_config
from .checkpoints.headers import Headers, read_headers
from .checkpoints.names import kind_of_name, split_name
from .checkpoints.scheme import Kind, is_wide_float
from .checkpoints.stream import Tensors
from .method import RESTART
from .options import NAME
from .pickles import check_no_pickles

_PLACE = ("model", "revision", "model_weights")  # what vLLM overwrites when it is given a `weights_path`
_WEIGHTS = ("weight", "qweight", "weight_packed")


class ReloadSource:
    """Two formats can have the same tensors, and a folder can be overwritten, so each reload is checked."""

    def __init__(self, config: VllmConfig, checkpoint: Checkpoint | None) -> None:
        self.config, self.checkpoint = config, checkpoint
        self.place = _place_of(config.model_config)
        self.first_declared = declared_config(self.place["model"], self.place["revision"], fetch=False)
        # The same, unless the user has corrected it: by `hf_overrides` or `hf_config_path`.
        self.understood = getattr(config.quant_config, "declared", None)

    def check(self, weights: Tensors) -> None:
        """Before the first of `weights` is read. Those from a trainer have no source to check."""
        new = copy.copy(self.config.model_config)
        moved = _place_of(new) != self.place
        from_loader = getattr(weights, "__name__", None) == "get_all_weights"  # the loader's generator
        pinned = new.revision and not Path(new.model).is_dir()
        vars(self.config.model_config).update(self.place)  # a place that is refused is not remembered
        # Only vLLM's loader reads object storage.
        if (moved or (from_loader and not pinned)) and "://" not in new.model:
            check_no_pickles(new, self.config.load_config)
            self._check_format(new)
        self.place = _place_of(new)
        vars(self.config.model_config).update(self.place)

    def _check_format(self, model: ModelConfig) -> None:
        old, declared = self.checkpoint, declared_config(model.model, model.revision)
        headers = read_headers(model.model, model.revision, fetch=old is not None)
        packed = _packed_projections(headers)
        if declared in (None, self.first_declared):
            declared = self.understood if packed or declared else None
        new = Checkpoint(declared, headers) if declared else None
        if new is None and packed:
            raise ValueError(_otherwise(model.model, packed[0]))
        for module in new.modules if new else dict.fromkeys(split_name(name)[0] for name in headers):
            scheme = new and new.scheme_of(module)
            # Of a module that it has not seen, a config may say that even a norm is quantized.
            known = scheme or (old and module in old.modules) or kind_of_name(module) is not Kind.OTHER
            if known and scheme != (old and old.scheme_of(module)):
                raise ValueError(_otherwise(model.model, module))


def _otherwise(path: str, module: str) -> str:
    return f"{NAME}: {path} stores {module} otherwise than the first checkpoint. {RESTART}"


def _place_of(model: ModelConfig) -> dict[str, Any]:
    return {field: getattr(model, field) for field in _PLACE}


def _packed_projections(headers: Headers) -> list[str]:
    narrow = (split_name(name) for name, header in headers.items() if not is_wide_float(header.dtype))
    return [module for module, leaf in narrow if leaf in _WEIGHTS and kind_of_name(module) is not Kind.OTHER]
