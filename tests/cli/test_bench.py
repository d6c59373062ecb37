"""`vllm-w4a8 bench`. Nothing here asserts a time."""

import json
import re

import pytest

from tests.support.formats import FORMATS
from tests.support.models import write_model
from vllm_w4a8.cli import main

SMALL = ["--batch=2", "--prompt-tokens=8", "--answer-tokens=4", "--rounds=1"]
SMALL += ["--enforce-eager", "--gpu-memory-utilization=0.1"]


def test_both_engines_are_timed_and_only_ours_gets_the_options(tmp_path, capfd):
    model, options = write_model(tmp_path, "qwen3_moe"), '{"w4a8_moe": {"attention_bits": 4}}'
    main(["bench", str(model), "--json", "--additional-config", options, *SMALL])
    result = json.loads(capfd.readouterr().out)
    ours, stock = result["w4a8_moe"], result["stock"]
    assert (
        ours.keys()
        == stock.keys()
        == {"prefill_tokens_per_s", "single_ms_per_token", "batch_ms_per_token", "weights_gib"}
    )
    assert 0 < ours["weights_gib"] < stock["weights_gib"] and result["batch"] == 2


@pytest.mark.slow
@pytest.mark.cpu_mode
def test_the_table_says_why_stock_vllm_has_no_figures(tmp_path, capfd):
    model, _ = FORMATS["awq"].write(write_model(tmp_path / "float", "qwen3"), tmp_path)
    main(["bench", str(model), *SMALL])
    printed = capfd.readouterr().out
    assert re.search(r"^2 requests, ms per token +- +-?[\d.]+ +-$", printed, re.MULTILINE)
    assert "Stock vLLM did not start: " in printed


def test_bad_input_gets_a_message(tmp_path):
    with pytest.raises(SystemExit, match="bench: --batch must be at least 1"):
        main(["bench", str(tmp_path), "--batch", "0"])
    with pytest.raises(SystemExit, match=r"bench: .*config\.json"):
        main(["bench", str(tmp_path)])
