"""The data files: one for each suite, rewritten as each row arrives."""

import contextlib
import importlib.metadata
import json
import platform
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import vllm_w4a8

from .plan import Job, Row, sm_name
from .shapes import SHAPES

Data = dict[str, Any]  # one file


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version(), "vllm-w4a8": vllm_w4a8.__version__}
    for package in ("vllm", "torch", "triton", "humming-kernels"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


class Recorder:
    def __init__(self, folder: Path, jobs: Sequence[Job], card: Row, command: str) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.card = folder, card
        self.header = {
            "command": command,
            "date": datetime.now(UTC).date().isoformat(),
            "versions": _versions(),
        }
        self.files: dict[str, Data] = {}
        for job in jobs:
            if job.suite != "card":
                empty: Data = {"capability": job.capability} if job.capability else {}
                empty |= {"backends": [], "shapes": [], "tokens": sorted(job.tokens), "rows": []}
                data = self.files.setdefault(job.suite, empty)
                data["backends"] = list(dict.fromkeys([*data["backends"], *(job.variants or [job.backend])]))
                data["shapes"] = list(dict.fromkeys([*data["shapes"], *job.shapes]))
        for suite in self.files:
            self._write(suite)

    def __call__(self, job: Job, row: Row) -> None:
        if job.suite == "card":
            self.card |= row
        else:
            self.files[job.suite]["rows"].append({"backend": job.backend} | row)
        for suite in self.files if job.suite == "card" else [job.suite]:
            self._write(suite)

    def _write(self, suite: str) -> None:
        """One row to a line, and never half a file."""
        fields = {"suite": suite, **self.header, "card": self.card, **self.files[suite]}
        rows = ",\n".join(f"  {json.dumps(row)}" for row in fields.pop("rows"))
        head = "".join(f" {json.dumps(key)}: {json.dumps(value)},\n" for key, value in fields.items())
        draft = self.folder / f"{suite}.draft"
        draft.write_text(f'{{\n{head} "rows": [\n{rows}\n ]\n}}\n')
        draft.replace(draft.with_suffix(".json"))


def place(data: Data) -> str:
    """The card, and whose code it ran if that was not its own."""
    older = f", running {sm_name(data['capability'])} code" if "capability" in data else ""
    return f"{data['card']['name']}{older}"


def read(folder: Path) -> dict[str, Data]:
    paths = {suite: folder / f"{suite}.json" for suite in SHAPES}
    return {suite: json.loads(path.read_text()) for suite, path in paths.items() if path.exists()}
