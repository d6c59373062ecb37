"""The releases of vLLM that the plugin is tested with."""

import os
import re

import vllm

from ..errors import NAME

TESTED_VLLM = ("0.35", "0.36")
ALLOW_UNTESTED = "W4A8_ALLOW_UNTESTED_VLLM"


def accepts_vllm_version() -> bool:
    """A development build that bears a tested number is not that release."""
    release = re.fullmatch(r"(\d+\.\d+)\.\d+(\.post\d+)?(\+.*)?", vllm.__version__)
    return bool(release and release[1] in TESTED_VLLM) or os.environ.get(ALLOW_UNTESTED) == "1"


def check_vllm_version() -> None:
    if not accepts_vllm_version():
        raise ValueError(
            f"{NAME} is tested with vLLM {' and '.join(TESTED_VLLM)}, not {vllm.__version__}, and relies on "
            f"its internals. Install vllm=={TESTED_VLLM[-1]}.*, or set {ALLOW_UNTESTED}=1 to go on anyway."
        )
