"""What release 0.1.0 wrote still loads, and the names in its manual still work.

`data/0.1.0` has its quantizer's output for a random model, and its engine's log-probabilities for that.
`kernels/tuning/test_files.py` has its tuning file.
"""

import inspect
import pkgutil
from dataclasses import fields
from importlib.metadata import distribution
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support.engine import prompt_logprobs
from tests.support.plugin import w4a8_engine
from vllm_w4a8.cli import main
from vllm_w4a8.options import Options
from vllm_w4a8.quantize import Settings
from vllm_w4a8.report import Report

OLD = Path(__file__).parent / "data" / "0.1.0"


@pytest.mark.cpu_mode
def test_its_checkpoint_gives_the_same_output():
    with w4a8_engine(OLD / "checkpoint") as llm:
        logprobs = prompt_logprobs(llm, list(range(3, 15)))
    torch.testing.assert_close(
        logprobs, load_file(OLD / "logprobs.safetensors")["logprobs"], atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(
    ("path", "parameters"),
    [
        ("vllm_w4a8.report:report", "model"),
        (
            "vllm_w4a8.model_patches.norm_quant:rms_norm_input_quant",
            "norm x residual consumer keep_unquantized",
        ),
        ("vllm_w4a8.quantize:quantize", "model out calibration settings device overwrite progress"),
        ("vllm_w4a8.quantize.calibration:read_windows", "source tokenizer samples"),
    ],
)
def test_its_functions_keep_their_parameters(path, parameters):
    found = list(inspect.signature(pkgutil.resolve_name(path)).parameters)
    assert found[: len(parameters.split())] == parameters.split()


def test_its_fields_options_and_entry_points_are_there():
    for kind, names in (
        (Settings, "weights group_size layers static_inputs samples length columns split"),
        (Options, "activations hoist group_size attention_bits kernels exact_scales"),
        (Report, "layers norms norms_hoisted routers_hoisted moe_calls moe_hand_overs"),
        (Report, "bytes_held bytes_packed bytes_unquantized"),
    ):
        assert {field.name for field in fields(kind)} >= set(names.split())
    ours = distribution("vllm-w4a8").entry_points
    assert len(ours) == 4 and all(callable(point.load()) for point in ours)


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("demo", "--prompt"),
        ("inspect", "--tensor-parallel-size --revision --json"),
        ("tune", "model"),
        ("quantize", "--calibration --samples --length --columns --split --layers --group-size"),
        ("quantize", "--static-inputs --weights --device --overwrite"),
    ],
)
def test_its_commands_keep_their_flags(capsys, command, flags):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert set(flags.split()) <= set(capsys.readouterr().out.split())
