import re
from dataclasses import fields
from pathlib import Path

import pytest
from lm_eval._cli.utils import try_parse_json

from vllm_w4a8.options import Options


def test_only_our_section_is_read():
    assert Options.parse({"another_plugin": {"hoist": 3}}) == Options(hoist=None, kernels="auto")
    assert Options.parse({"w4a8_moe": {"activations": "fp8", "hoist": False}}) == Options("fp8", False)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"activation": "fp8"}, "unknown option 'activation'; the valid ones are activations, hoist"),
        ({"activations": "int4"}, 'the valid values are "int8", "fp8"'),
        ({"kernels": "hopper"}, 'the valid values are "auto", "ampere", "triton", "reference"'),
        ({"hoist": 1}, "the valid values are true, false"),
        ({"kernels": None}, "'kernels' cannot be None"),
        ({"group_size": "96"}, "the valid values are 32, 64, 128"),
        ("fp8", "must be a JSON object"),
    ],
)
def test_a_mistake_is_answered_with_what_is_valid(given, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        Options.parse({"w4a8_moe": given})


def test_values_may_come_as_text_in_any_case():
    given = {"activations": "FP8", "group_size": "64", "hoist": "false", "exact_scales": "True"}
    assert Options.parse({"w4a8_moe": given}) == Options("fp8", False, 64, exact_scales=True)


@pytest.mark.parametrize(
    "key",
    ["w4a8", "w4a8-moe", "W4A8_MOE", "vllm-w4a8", "w4a8_moe.hoist", "w8a4_moe", "activations", "Group-Size"],
)
def test_options_outside_their_key_are_named(key):
    with pytest.raises(ValueError, match=f"additional_config has '{key}', which nothing reads"):
        Options.parse({key: {"activations": "fp8"}, "w4a8_moe": {}})


def test_the_manual_lists_every_option():
    manual = (Path(__file__).parents[1] / "docs/options.md").read_text()
    assert [field.name for field in fields(Options) if f"| `{field.name}` |" not in manual] == []


def test_the_manuals_lm_eval_command_passes_the_options_as_a_dict():
    manual = (Path(__file__).parents[1] / "docs/options.md").read_text()
    given = try_parse_json(re.search(r"--model_args[\s\\]+'(.*?)'", manual, re.DOTALL)[1])
    assert Options.parse(given["additional_config"]).activations == "fp8"
