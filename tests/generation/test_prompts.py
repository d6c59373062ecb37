"""The seeds from which a model is asked to write."""

import re
import tomllib
from itertools import islice

import pytest
from transformers import AutoTokenizer

from tests.support.models import write_tokenizer
from tests.support.quantizer import TEMPLATE
from vllm_w4a8.generation import prompts
from vllm_w4a8.generation.prompts import CALIBRATION, COMPARISON, Prompt


def first(name, count, seed=0):
    return list(islice(prompts.series(name, seed), count))


@pytest.fixture
def tokenizer(tmp_path):
    write_tokenizer(tmp_path, TEMPLATE)
    return AutoTokenizer.from_pretrained(tmp_path)


def test_a_series_is_seeded_and_varied():
    asked = first(CALIBRATION, 500)
    assert asked == first(CALIBRATION, 500) != first(CALIBRATION, 500, seed=1)
    assert len({prompt.request for prompt in asked}) > 450 and len({prompt.seed for prompt in asked}) == 500
    assert not [prompt for prompt in asked if re.search(r"\$[a-z{]", prompt.request)]


def test_a_few_prompts_cover_every_kind():
    few = first(CALIBRATION, 42)
    for has in (
        lambda prompt: prompt.tools,
        lambda prompt: prompt.system,
        lambda prompt: prompt.thinking,
        lambda prompt: re.search("[\u4e00-\u9fff]", prompt.request),
        lambda prompt: "unit tests" in prompt.request,
        lambda prompt: "LaTeX" in prompt.request,
    ):
        assert 0 < sum(bool(has(prompt)) for prompt in few) < 42


def test_models_are_not_scored_on_what_they_were_calibrated_on():
    one, other = (tomllib.loads(prompts._text(name)) for name in (CALIBRATION, COMPARISON))
    for part in "prompts", "slots":
        ours, theirs = (
            {
                text
                for kind, texts in seeds[part].items()
                for text in texts
                if (part, kind) != ("slots", "code")
            }
            for seeds in (one, other)
        )
        assert ours and not ours & theirs


def test_a_template_gets_what_it_takes(tokenizer):
    prompt = Prompt("w3", system="w4", tools=[{"name": "w5"}], thinking=True)
    extras = "{{ tools[0].name if tools }} {{ 'w6' if enable_thinking }} {{ 'w11' if add_generation_prompt }}"
    tokenizer.chat_template = TEMPLATE + extras
    assert prompts.tokens_of(prompt, tokenizer) == [11, 4, 10, 3, 5, 6, 11]
    tokenizer.chat_template += "{{ raise_exception('no system') if messages[0].role == 'system' }}"
    assert prompts.tokens_of(prompt, tokenizer) == [10, 3, 6, 11]
    tokenizer.chat_template = "{{ raise_exception('only images') }}"
    with pytest.raises(ValueError, match="refuses a user's plain message: only images"):
        prompts.tokens_of(prompt, tokenizer)
    tokenizer.chat_template = None
    assert prompts.tokens_of(prompt, tokenizer) == [3]


def test_a_template_s_date_does_not_move(tokenizer):
    tokenizer.chat_template = "\n{{ strftime_now('%d %b %Y') if strftime_now is defined }}"
    assert prompts.templated(tokenizer, [{"role": "user", "content": ""}]) == "\n15 Jan 2026"
