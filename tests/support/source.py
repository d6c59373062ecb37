"""The package's own source files."""

from pathlib import Path

import vllm_w4a8


def modules():
    """Each module's path, by its name. Two of the folders are links."""
    root = Path(vllm_w4a8.__file__).parent
    paths = [*root.glob("*.py"), *(path for folder in root.iterdir() for path in folder.rglob("*.py"))]
    return {
        ".".join(p.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__"): p for p in paths
    }
