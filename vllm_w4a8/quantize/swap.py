"""Exchanges some of a folder's files for new ones, all or none, and touches nothing else in it."""

import json
import os
import shutil
from contextlib import suppress
from pathlib import Path


class Swap:
    """The old files wait in `aside` until the last new one is in. A journal lets a later run undo it."""

    def __init__(self, folder: Path, new: Path, aside: Path) -> None:
        self._folder, self._new, self._aside = folder, new, aside
        self._journal, self._old = aside / "journal.json", aside / "files"

    def begun(self) -> bool:
        return self._journal.exists()

    def run(self, old: list[str], new: list[str], key: str) -> None:
        """The file `key` goes first and comes last, so that no loader takes a mix of old and new."""
        if not self._folder.exists():
            self._new.rename(self._folder)
            flush(self._folder.parent)
            return
        old, new = sorted(old, key=key.__ne__), sorted(new, key=key.__eq__)
        self._aside.mkdir(exist_ok=True)
        (draft := self._aside / "draft").write_text(json.dumps([old, new]))
        flush(draft)
        flush(draft.replace(self._journal).parent)
        try:
            for name in old:
                _move(name, self._folder, self._old)
            for name in new:
                _move(name, self._new, self._folder)
            flush(self._folder)
        except BaseException:
            self.undo()
            raise
        self._journal.unlink()
        flush(self._aside)
        for parent in (parent for name in old for parent in Path(name).parents[:-1]):
            with suppress(OSError):  # only an empty folder goes
                (self._folder / parent).rmdir()

    def undo(self) -> None:
        """Take back a swap that has not ended. Of one that has, delete the old files."""
        if self.begun():
            old, new = json.loads(self._journal.read_text())
            for name in reversed(new):
                if (self._folder / name).exists() and self._new.exists() and not (self._new / name).exists():
                    _move(name, self._folder, self._new)
            for name in reversed(old):
                if (self._old / name).exists():
                    _move(name, self._old, self._folder)
            self._journal.unlink()
        if self._aside.exists():
            shutil.rmtree(self._aside)


def _move(name: str, source: Path, target: Path) -> None:
    if os.path.lexists(target / name):
        raise FileExistsError(f"{target / name} is in the way of {source / name}. Move it, and try again.")
    (target / name).parent.mkdir(parents=True, exist_ok=True)
    (source / name).rename(target / name)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
