"""The output folder. It is built inside `OUT.partial`, and takes its own name only when it is whole."""

import fcntl
import json
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from .source import INDEX, Source

REPORT = "quantization_report.json"
# On average, at most. A GPU quantizes a layer faster than a disk takes the hidden states after it.
_STATE_BYTES_A_SECOND = 50e6


def check_target(out: Path, source: Source, overwrite: bool) -> None:
    """Only an empty folder or, when told to, this quantizer's own output may be replaced."""
    if source.folder.resolve().is_relative_to(out):
        raise ValueError(f"{out} holds the model that is being quantized. Name another folder.")
    if not out.exists():
        return
    if not out.is_dir() or (any(out.iterdir()) and not (out / REPORT).exists()):
        raise FileExistsError(f"{out} exists, and is not this quantizer's output. Name another folder.")
    if any(out.iterdir()) and not overwrite:
        raise FileExistsError(f"{out} exists. Name another folder, or replace it with --overwrite.")
    if out.is_mount():
        raise ValueError(f"{out} is a mount point, which cannot be renamed into place. Name a folder in it.")


@contextmanager
def workspace(out: Path, identity: dict[str, Any], overwrite: bool) -> Iterator["Workspace"]:
    """Lock `OUT.partial`. What an earlier run left there is kept if that run had the same `identity`."""
    folder = out.with_name(f"{out.name}.partial")
    folder.mkdir(parents=True, exist_ok=True)
    marker = folder / "run.json"
    if any(folder.iterdir()) and not marker.exists():
        raise FileExistsError(
            f"{folder} exists, and is not this quantizer's. Move it, or name another output."
        )
    with marker.open("a+") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileExistsError(f"another run is writing {out}") from None
        work, wanted = Workspace(out, folder), json.loads(json.dumps(identity))
        if work.resumable():
            earlier = json.loads(marker.read_text())
            if changed := [key for key in wanted if earlier.get(key) != wanted[key]]:
                if not overwrite:
                    raise FileExistsError(
                        f"{folder} holds an unfinished run that differs in: {', '.join(changed)}. "
                        "Repeat that run's command to resume it, or start again with --overwrite."
                    )
                work.clear()
        if not work.resumable():
            work.clear()
            file.truncate(0)
            file.write(json.dumps(wanted))
            file.flush()
            os.fsync(file.fileno())
        yield work


class Workspace:
    def __init__(self, out: Path, folder: Path) -> None:
        self._out, self._folder = out, folder
        self._checkpoint, self._state = folder / "checkpoint", folder / "state.safetensors"
        self._replaced = folder / "replaced"
        self._saved_at = time.monotonic()

    def resumable(self) -> bool:
        return self._state.exists() and self._checkpoint.exists()

    def clear(self) -> None:
        self._state.unlink(missing_ok=True)
        for folder in (self._checkpoint, self._replaced):
            if folder.exists():
                shutil.rmtree(folder)
        self._checkpoint.mkdir()

    def restore(self, hidden: Tensor) -> list[list[dict[str, Any]]]:
        """The report's rows for each finished layer. `hidden` becomes the last one's output."""
        if not self.resumable():
            return []
        try:
            with safe_open(self._state, "pt") as file:
                hidden.copy_(file.get_tensor("hidden"))
                return json.loads(file.metadata()["layers"])
        except SafetensorError as error:
            raise ValueError(f"{self._state} is damaged. Delete {self._folder} to start again.") from error

    def save_state(self, hidden: Tensor, layers: list[list[dict[str, Any]]]) -> None:
        """Make this the point to resume from, unless the last one is too recent to be worth replacing."""
        if time.monotonic() - self._saved_at >= hidden.nbytes // _STATE_BYTES_A_SECOND:
            self._save(self._state, {"hidden": hidden.cpu()}, {"layers": json.dumps(layers)})
            self._saved_at = time.monotonic()

    def save_shard(self, index: int, count: int, tensors: dict[str, Tensor]) -> None:
        self._save(self._shard(index, count), tensors, {"format": "pt"})

    def finish(self, source: Source, shards: int, config: dict[str, Any], report: dict[str, Any]) -> None:
        paths = [self._shard(index, shards) for index in range(shards)]
        weight_map: dict[str, str] = {}
        for path in paths:
            with safe_open(path, "pt") as file:
                weight_map |= dict.fromkeys(file.keys(), path.name)
        for name in source.companions():
            (self._checkpoint / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(source.folder / name, self._checkpoint / name)
        size = sum(path.stat().st_size for path in paths)
        index = {"metadata": {"total_size": size}, "weight_map": weight_map}
        for title, content in ((INDEX, index), (REPORT, report), ("config.json", config)):
            (self._checkpoint / title).write_text(json.dumps(content, indent=2) + "\n")
        for path in self._checkpoint.rglob("*"):
            _flush(path)
        if self._out.exists():
            self._out.rename(self._replaced)
        self._checkpoint.rename(self._out)
        _flush(self._out.parent)
        self.clear()  # the marker goes last, so that whatever a kill leaves is still known to be ours
        self._checkpoint.rmdir()
        shutil.rmtree(self._folder)

    def _shard(self, index: int, count: int) -> Path:
        return self._checkpoint / f"model-{index + 1:05}-of-{count:05}.safetensors"

    def _save(self, path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
        scratch = self._folder / "writing"
        try:
            save_file(tensors, scratch, metadata)
        except SafetensorError as error:
            raise OSError(f"could not write {path}: {error}. The same command resumes the run.") from error
        shutil.copymode(self._folder / "run.json", scratch)  # safetensors ignores the umask
        _flush(scratch)
        scratch.replace(path)
        _flush(path.parent)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
