"""The JSON record of a run that either holds or does not."""

import json
import platform
import shlex
import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch
import triton


def write_record(path: Path, command: str, checks: dict[str, bool], **fields: Any) -> None:
    """Write the record, with a line for each field and for each item of a list."""

    def text(value: Any) -> str:
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return "[\n  " + ",\n  ".join(map(json.dumps, value)) + "\n ]"
        return json.dumps(value)

    record = {
        "command": f"python -m {command} {shlex.join(sys.argv[1:])}".replace(str(path), path.name),
        "date": datetime.now(UTC).date().isoformat(),
        "versions": dict(
            python=platform.python_version(), torch=torch.__version__, triton=triton.__version__
        ),
        "checks": checks,
    } | fields
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("{\n" + ",\n".join(f' "{key}": {text(value)}' for key, value in record.items()) + "\n}\n")


def exit_with(checks: dict[str, bool]) -> None:
    for name, holds in checks.items():
        print(f"{'ok' if holds else 'FAILED':6} {name}")
    sys.exit(0 if all(checks.values()) else 1)
