"""Checkpoints written by each format's own tool, against that tool's own output.

W4A8_TOOLS names a folder with a virtual environment for each tool, called as in `tests.support.tools.CASES`.
"""

import os
import subprocess
from pathlib import Path

import pytest
import torch

from tests.support import tools
from tests.support.engine import prompt_logprobs
from tests.support.models import write_model, write_tokenizer
from tests.support.plans import inspected
from tests.support.plugin import distance, model_of, w4a8_engine
from vllm_w4a8.report import report

pytestmark = [pytest.mark.slow, pytest.mark.cpu_mode]


@pytest.mark.parametrize("case", tools.CASES)
def test_the_engine_gives_what_the_tool_gives(tmp_path, capsys, case):
    python = Path(os.environ.get("W4A8_TOOLS", ""), tools.CASES[case][0], "bin", "python").absolute()
    if not python.exists():
        pytest.skip(f"needs {tools.CASES[case][0]} under W4A8_TOOLS")
    source, model = write_model(tmp_path / "float", "qwen3_moe"), tmp_path / "model"
    write_tokenizer(source)
    environment = os.environ | {"GPTQMODEL_CPU_WORKERS": "2"}  # it does not start with fewer
    subprocess.run(
        [python, "-P", tools.__file__, case, source, model], check=True, cwd=tmp_path, env=environment
    )
    expected = torch.load(model / "expected.pt")
    assert inspected(model).serves
    with w4a8_engine(model) as llm:
        gap, summary = (
            distance(prompt_logprobs(llm, expected["prompt"]), expected["logprobs"]),
            report(model_of(llm)),
        )
    with capsys.disabled():
        print(f"\n>> {case}: {gap:.4f}, {summary.layers['routed experts']}")
    assert gap < (0.15 if case == "modelopt-w4a8-awq" else 0.03)
    assert all(
        runs.startswith(case[-5:].upper() if case.endswith("fp4") else "INT4")
        for kind in ("attention", "routed experts")
        for runs in summary.layers[kind]
    )
