import re
from dataclasses import fields
from pathlib import Path

import pytest

from vllm_w4a8.options import Options


def test_only_our_section_is_read():
    assert Options.parse({"another_plugin": {"hoist": 3}}) == Options(hoist=None, kernels="auto")
    assert Options.parse({"w4a8_moe": {"activations": "fp8", "hoist": False}}) == Options("fp8", False)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"activation": "fp8"}, "unknown option 'activation'; the valid ones are activations, hoist"),
        ({"activations": "int4"}, 'the valid values are "int8", "fp8"'),
        ({"kernels": "hopper"}, 'the valid values are "auto", "triton", "reference"'),
        ({"hoist": 1}, "the valid values are true, false"),
        ({"kernels": None}, "'kernels' cannot be None"),
        ({"group_size": "128"}, "the valid values are 32, 64, 128"),
        ("fp8", "must be a JSON object"),
    ],
)
def test_a_mistake_is_answered_with_what_is_valid(given, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        Options.parse({"w4a8_moe": given})


def test_the_manual_lists_every_option():
    manual = (Path(__file__).parents[1] / "docs/options.md").read_text()
    assert [field.name for field in fields(Options) if f"| `{field.name}` |" not in manual] == []
