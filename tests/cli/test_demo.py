"""The `vllm-w4a8` command and its demo."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.engine import generate
from tests.support.models import words, write_model, write_tokenizer
from tests.support.plugin import w4a8_engine
from vllm_w4a8 import __version__
from vllm_w4a8.cli import main

PROMPT = [11, 22, 33]


def write_demo_model(directory, chat_template=None):
    write_tokenizer(write_model(directory, "granitemoe", max_position_embeddings=1024), chat_template)
    return str(directory)


def run_command(*arguments, **environment):
    """The installed command, as on a machine with no GPU."""
    inherited = {key: value for key, value in os.environ.items() if key != "W4A8_CPU"}
    return subprocess.run(
        [Path(sys.executable).with_name("vllm-w4a8"), *arguments],
        env=inherited | {"CUDA_VISIBLE_DEVICES": "-1"} | environment,
        capture_output=True,
        text=True,
    )


def test_version():
    assert run_command("--version").stdout == f"vllm-w4a8 {__version__}\n"


def test_the_commands_import_nothing_heavy_until_they_run():
    code = "import sys, vllm_w4a8.cli; print({'torch', 'vllm'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_demo_turns_cpu_mode_on_and_says_so(tmp_path):
    result = run_command("demo", write_demo_model(tmp_path), "--prompt", words(PROMPT))
    assert result.returncode == 0, result.stderr
    assert "no GPU, so the demo sets W4A8_CPU=1" in result.stdout
    assert re.search(rf"^> {words(PROMPT)}\nw\d+", result.stdout, re.MULTILINE)
    assert 40 < int(re.search(r"Memory: .* saved, (\d+)%", result.stdout)[1]) < 75
    assert re.search(r"Speed: +[\d.]+ tokens/s on the CPU", result.stdout)


@pytest.mark.cpu_mode
def test_demo_prints_the_engines_answer_to_the_chat_prompt(tmp_path, capsys):
    model = write_demo_model(tmp_path, chat_template="w7 {{ messages[0]['content'] }} w8")
    main(["demo", model, "--prompt", words(PROMPT)])
    printed = capsys.readouterr().out
    with w4a8_engine(model, dtype=torch.bfloat16) as llm:
        (answer,) = generate(llm, [[7, *PROMPT, 8]], max_tokens=4)
    assert f"> {words(PROMPT)}\n{words(answer)} " in printed


@pytest.mark.parametrize(("switch", "message"), [("0", "rules out the CPU"), ("yes", "must be 1")])
def test_demo_respects_the_switch(tmp_path, switch, message):
    result = run_command("demo", tmp_path, W4A8_CPU=switch)
    assert result.returncode == 1
    assert message in result.stderr and "Traceback" not in result.stderr


def test_demo_refuses_bad_input_with_a_message(tmp_path):
    with pytest.raises(SystemExit, match="vllm-w4a8 demo: the prompt is empty"):
        main(["demo", str(tmp_path), "--prompt", " "])
    with pytest.raises(SystemExit, match=r"(?s)vllm-w4a8 demo: .*config\.json"):
        main(["demo", str(tmp_path)])
