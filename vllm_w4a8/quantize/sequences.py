"""The token sequences that a model is calibrated on: from the user's data, or from chats that it writes."""

import hashlib
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import AutoTokenizer

from .. import cpu
from ..generation import calibration as own_chats
from .calibration import first_tokens, windows_of
from .corpus import Corpus
from .model import Model
from .settings import Settings


@dataclass(frozen=True)
class Sequences:
    windows: Tensor  # [samples, length]
    firsts: Tensor  # [count, 1]: for a MoE model, the tokens that also run as prompts of their own
    columns: list[str]  # that were read

    def digest(self) -> str:
        return hashlib.sha256(self.windows.numpy().tobytes()).hexdigest()


class Calibration:
    def __init__(self, model: Model, settings: Settings, is_moe: bool) -> None:
        self._model, self._settings, self._is_moe = model, settings, is_moe
        self._context = model.config.max_position_embeddings
        if settings.length > self._context:
            raise ValueError(
                f"the model takes {self._context} tokens at most, so --length cannot be {settings.length}"
            )
        folder = model.source.folder
        if not any(path.name.startswith(("tokenizer", "vocab")) for path in folder.iterdir()):
            raise FileNotFoundError(f"{folder} has no tokenizer")
        self._tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        # vLLM serves these for pooling, and they get no chats whatever their tokenizer has.
        names = model.source.config.get("architectures") or ["ForCausalLM"]
        generates = any(name.endswith(("ForCausalLM", "ForConditionalGeneration")) for name in names)
        self._embeds = not generates or (folder / "modules.json").exists()

    def read(self, data: str) -> Sequences:
        settings = self._settings
        corpus = Corpus(data, self._tokenizer, settings.columns, settings.split)
        windows = windows_of(corpus, settings.samples, settings.length, as_answers=not self._embeds)
        firsts = first_tokens(windows, self._tokenizer) if self._is_moe else windows[:0, :1]
        return Sequences(windows, firsts, corpus.columns_used())

    def check_can_write(self) -> None:
        if self._embeds:
            raise ValueError(
                "this model embeds or classifies text, and cannot write any. Give --calibration."
            )
        if self._settings.columns:
            raise ValueError("--columns names columns of --calibration, which was not given")

    def write(self, file: Path, engine_arguments: tuple[str, ...], progress: bool) -> Sequences:
        """The model's own chats, of which `file` keeps those that are done."""
        source, settings, device = self._model.source, self._settings, self._model.device
        job = own_chats.Job(
            model=source.folder,
            weight_bytes=sum(shard.stat().st_size for shard in source.shards),
            is_fp8=source.is_fp8,
            context=self._context,
            tokens=math.ceil(1.01 * settings.samples * settings.length),  # text is tokenized in pieces
            length=settings.length,
            seed=settings.seed,
            engine_arguments=engine_arguments,
            progress=progress,
        )
        environment = {cpu.SWITCH: str(int(device.type == "cpu"))}
        if device.index is not None:
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            environment["CUDA_VISIBLE_DEVICES"] = (
                visible.split(",")[device.index] if visible else str(device.index)
            )
        own_chats.write(job, file, self._tokenizer, environment)
        return self.read(str(file))
