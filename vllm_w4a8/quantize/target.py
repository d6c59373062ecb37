"""What an output folder already holds: which files are the quantizer's to replace, and which must stay."""

import hashlib
import os
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from ..checkpoints import smoothing
from ..checkpoints.headers import read_json
from ..errors import listed
from .companions import companions
from .settings import CHATS
from .source import INDEX, Source

REPORT, CONFIG = "quantization_report.json", "config.json"
_SHARDS = "model-?????-of-?????.safetensors"
_WRITTEN = (REPORT, CONFIG, INDEX, smoothing.FILE)
# One of these that is left from another model would change how the new one loads.
_LOADED = (
    *_WRITTEN,
    "tokenizer*",
    "vocab*",
    "merges.txt",
    "*_tokens*.json",
    "chat_template.*",
    "generation_config.json",
    "*processor_config.json",
    "modules.json",
)
_FOR_PEOPLE = ("*.md", "LICENSE*", "NOTICE*", ".git*")


@dataclass(frozen=True)
class Changes:
    old: list[str]  # the quantizer's files, which go
    kept: list[str]  # the user's, in place of the source's of the same name
    copies: list[str]  # of the source's files, to be made
    companions: dict[
        str, str | None
    ]  # the digests of the source's files, but for those that the user put there


class Target:
    def __init__(self, out: Path, source: Source, calibration: str | None, overwrite: bool) -> None:
        """Without `calibration`, the run also writes the model's own chats."""
        if source.folder.resolve().is_relative_to(out):
            raise ValueError(f"{out} holds the model that is being quantized. Name another folder.")
        self.out, self.source, self.overwrite = out, source, overwrite
        self._calibration = None if calibration is None else Path(calibration).resolve()
        self._written = (*_WRITTEN, CHATS) if calibration is None else _WRITTEN
        ours = {source.folder.resolve() / name for name in self._written}
        shards = {shard.parent.resolve() / shard.name for shard in source.shards}
        outdated = source.folder.resolve() / "hf_quant_config.json"  # an FP8 source's
        self._companions = companions(
            source.folder, source.config, source.headers, {out, outdated, *ours, *shards}
        )

    def changes(self) -> Changes:
        """Raises if the new checkpoint cannot take the folder without a loss."""
        out = self.out
        sources = {name: digest(self.source.folder / name) for name in self._companions}
        if not out.exists() or (out.is_dir() and not out.is_mount() and not any(out.iterdir())):
            return Changes([], [], self._companions, sources)
        if out.is_mount():
            raise ValueError(f"{out} is a mount point, so nothing can be moved into it. Name a folder in it.")
        if (report := _own_report(out)) is None:
            raise FileExistsError(f"{out} exists, and is not this quantizer's output. Name another folder.")
        if not self.overwrite:
            raise FileExistsError(f"{out} exists. Name another folder, or replace it with --overwrite.")
        written = report["files"] if isinstance(report.get("files"), dict) else self._unlisted_files()
        old, kept, same, clashes = [REPORT], [], set(), []
        names = {*written, *sources, *self._written, *(path.name for path in out.glob(_SHARDS))}
        for name in sorted(name for name in names - {REPORT} if os.path.lexists(out / name)):
            found, new = digest(out / name), sources.get(name)
            if found and found == new:
                same.add(name)
            elif found and found == written.get(name) and self._may_go(name):
                old.append(name)
            elif new and (new == written.get(name) or _is(Path(name).name, *_FOR_PEOPLE)):
                kept.append(name)
            elif new or _is(name, _SHARDS, *self._written) or (name in written and _is(name, *_LOADED)):
                clashes.append(name)
        if clashes:
            raise FileExistsError(
                f"--overwrite replaces only what the quantizer wrote, and in {out} it cannot show that of "
                f"{listed(clashes)}. Move or delete {'that file' if len(clashes) == 1 else 'those files'}, "
                "or name another folder."
            )
        copies = [name for name in sources if name not in same and name not in kept]
        theirs = same - written.keys() if "files" in report else set()
        return Changes(old, kept, copies, {name: sources[name] for name in sources if name not in theirs})

    def _may_go(self, name: str) -> bool:
        """Not a link, nothing that is reached through one, and not the calibration data."""
        path, data = self.out / name, self._calibration
        is_data = data is not None and path.is_relative_to(data) and data.is_relative_to(self.out)
        return path.resolve() == path and path.is_relative_to(self.out) and not is_data

    def _unlisted_files(self) -> dict[str, str | None]:
        """For a report of version 0.2, which lists no files. None stands for one that may be the user's.

        That version wrote the shards, the source's files, the index, the report and the config, in this
        order. A file is its own if the times still show the order, and the file has its place in it.
        """
        out, shards = self.out, sorted(self.out.glob(_SHARDS))
        own = [path for path in (*shards, out / INDEX) if path.is_file()]
        times = [path.stat().st_mtime_ns for path in (*own, out / REPORT, out / CONFIG) if path.is_file()]
        in_order = bool(shards) and len(times) == len(shards) + 3 and times == sorted(times)
        files = {path.name: digest(path) for path in own}
        for path in (path for path in out.iterdir() if path.is_file() and _is(path.name, *_LOADED)):
            if not in_order:
                files.setdefault(path.name, None)
            elif times[-4] <= path.stat().st_mtime_ns <= times[-3]:
                files[path.name] = digest(path)
        config = _json_in(out / CONFIG)
        ours = config == self.source.config | {"quantization_config": config.get("quantization_config")}
        files[CONFIG] = digest(out / CONFIG) if ours or (in_order and times[-1] - times[-2] < 1e8) else None
        return files


def digest(path: Path) -> str | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _own_report(out: Path) -> dict[str, Any] | None:
    report = _json_in(out / REPORT)
    versions = report.get("versions")
    return report if isinstance(versions, dict) and "vllm-w4a8" in versions and "modules" in report else None


def _json_in(path: Path) -> dict[str, Any]:
    """Empty unless it holds an object."""
    try:
        return read_json(path)
    except ValueError:
        return {}


def _is(name: str, *patterns: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
