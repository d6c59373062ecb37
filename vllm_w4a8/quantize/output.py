"""The output folder. It is built inside `OUT.partial`, and takes its place only when it is whole."""

import fcntl
import json
import os
import shutil
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..errors import listed
from .settings import CHATS
from .source import INDEX
from .swap import Swap, flush
from .target import CONFIG, REPORT, Target, digest

# On average, at most. A GPU quantizes a layer faster than a disk takes the hidden states after it.
_STATE_BYTES_A_SECOND = 50e6
_MARKER, _MARKER_START = "run.json", '{"settings"'


def undo_interrupted_swap(out: Path) -> None:
    """A run that was killed as it replaced `out` has left the earlier files in `OUT.partial`."""
    if (swap := Workspace(out).swap).begun():
        with _locked(out):
            swap.undo()


@contextmanager
def workspace(out: Path, identity: dict[str, Any], overwrite: bool) -> Iterator["Workspace"]:
    """Lock `OUT.partial`. What an earlier run left there is kept if that run had the same `identity`."""
    work, wanted = Workspace(out), json.loads(json.dumps({"settings": None} | identity))
    with _locked(out) as marker:
        earlier = {}
        with suppress(ValueError):  # a marker that is cut short differs in everything
            earlier = json.load(marker)
        changed = [key for key in wanted if key not in earlier or earlier[key] != wanted[key]]
        if (work.resumable() or work.chats.exists()) and changed and not overwrite:
            raise FileExistsError(
                f"{work.folder} holds an unfinished run that differs in: {', '.join(changed)}. "
                "Repeat that run's command to resume it, or start again with --overwrite."
            )
        if changed or not work.resumable():
            work.clear()
        if changed:
            work.forget_chats()
            marker.truncate(0)
            marker.write(json.dumps(wanted))
            marker.flush()
            os.fsync(marker.fileno())
        yield work


@contextmanager
def _locked(out: Path) -> Iterator[IO[str]]:
    folder = Workspace(out).folder
    folder.mkdir(parents=True, exist_ok=True)
    marker = folder / _MARKER
    start = marker.read_bytes()[: len(_MARKER_START)] if marker.exists() else None
    if any(folder.iterdir()) and (start is None or not _MARKER_START.encode().startswith(start)):
        raise FileExistsError(
            f"{folder} exists, and is not this quantizer's. Move it, or name another output."
        )
    with marker.open("a+") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileExistsError(f"another run is writing {out}") from None
        file.seek(0)
        yield file


class Workspace:
    def __init__(self, out: Path) -> None:
        self.folder = folder = out.with_name(f"{out.name}.partial")
        self._checkpoint, self._state = folder / "checkpoint", folder / "state.safetensors"
        self._scratch, self.chats = folder / "writing", folder / CHATS
        self.swap = Swap(out, self._checkpoint, folder / "earlier")
        self._saved_at = time.monotonic()

    def resumable(self) -> bool:
        return self._state.exists() and self._checkpoint.exists()

    def clear(self) -> None:
        self.swap.undo()
        for file in self._state, self._scratch:
            file.unlink(missing_ok=True)
        if self._checkpoint.exists():
            shutil.rmtree(self._checkpoint)
        self._checkpoint.mkdir()

    def forget_chats(self) -> None:
        for file in self.folder.glob(f"{self.chats.stem}.*"):
            file.unlink()

    def restore(self, hidden: Tensor, shards: int) -> list[Any]:
        """What was saved of each finished layer. `hidden` becomes the last one's output."""
        if not self.resumable():
            return []
        path = self._state
        try:
            with safe_open(path, "pt") as state:
                layers = json.loads(state.metadata()["layers"])
                for index in range(len(layers)):
                    _tensor_names(path := self._shard(index, shards))
                hidden.copy_(state.get_tensor("hidden"))
                return layers
        except (SafetensorError, FileNotFoundError):
            warnings.warn(f"{path} is missing or cut short, so the run starts again", stacklevel=1)
            self.clear()
            return []

    def save_state(self, hidden: Tensor, layers: list[Any]) -> None:
        """Make this the point to resume from, unless the last one is too recent to be worth replacing."""
        if time.monotonic() - self._saved_at >= hidden.nbytes // _STATE_BYTES_A_SECOND:
            self._save(self._state, {"hidden": hidden.cpu()}, {"layers": json.dumps(layers)})
            self._saved_at = time.monotonic()

    def save_shard(self, index: int, count: int, tensors: dict[str, Tensor]) -> None:
        self._save(self._shard(index, count), tensors, {"format": "pt"})

    def finish(
        self, target: Target, shards: int, texts: dict[str, str], report: dict[str, Any]
    ) -> dict[str, Any]:
        """Add `texts` and the source's files, and move all into place. Returns the whole report."""
        new, paths = self._checkpoint, [self._shard(index, shards) for index in range(shards)]
        for path in set(new.iterdir()) - set(paths):  # from an earlier try at this
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        try:
            weight_map = {key: path.name for path in paths for key in _tensor_names(path)}
        except SafetensorError as error:
            raise OSError(f"a shard in {new} is damaged ({error}). Repeat the command.") from error
        size = sum(path.stat().st_size for path in paths)
        texts = texts | {INDEX: as_json({"metadata": {"total_size": size}, "weight_map": weight_map})}
        changes = target.changes()  # the folder may have changed since the run began
        for name in changes.copies:
            (new / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(target.source.folder / name, new / name)
        for name, text in texts.items():
            (new / name).write_text(text, encoding="utf-8")
        written = sorted([*texts, *(path.name for path in paths)])
        report = report | {"files": {name: digest(new / name) for name in written} | changes.companions}
        (new / REPORT).write_text(as_json(report))
        for path in new.rglob("*"):
            flush(path)
        self.swap.run(changes.old, [*written, *changes.copies, REPORT], key=CONFIG)
        if changes.kept:
            warnings.warn(f"your {listed(changes.kept)} stayed, in place of the source's", stacklevel=1)
        self.clear()  # the marker goes last, so that whatever a kill leaves is still known to be ours
        self.forget_chats()
        new.rmdir()
        (self.folder / _MARKER).unlink()
        if not any(self.folder.iterdir()):
            self.folder.rmdir()
        return report

    def _shard(self, index: int, count: int) -> Path:
        return self._checkpoint / f"model-{index + 1:05}-of-{count:05}.safetensors"

    def _save(self, path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
        try:
            save_file(tensors, self._scratch, metadata)
        except SafetensorError as error:
            raise OSError(f"could not write {path}: {error}. The same command resumes the run.") from error
        shutil.copymode(self.folder / _MARKER, self._scratch)  # safetensors ignores the umask
        flush(self._scratch)
        self._scratch.replace(path)
        flush(path.parent)


def as_json(content: dict[str, Any]) -> str:
    return json.dumps(content, indent=2) + "\n"


def _tensor_names(shard: Path) -> list[str]:
    with safe_open(shard, "pt") as file:
        return file.keys()
