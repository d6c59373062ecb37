"""eval/kl.py and the copies that it scores, on a tiny model."""

import json

import pytest

from eval import kl, rounded_copy
from tests.support.engine import prompt_logprobs
from tests.support.models import (
    load_reference,
    random_tokens,
    reference_logprobs,
    words,
    write_model,
    write_tokenizer,
)
from tests.support.plugin import distance, model_of, w4a8_engine
from vllm_w4a8.report import report


def test_the_weights_cost_more_than_the_activations(tmp_path):
    # Every expert is chosen, so that no near tie in routing adds noise.
    model = write_model(tmp_path / "model", "mixtral", num_experts_per_tok=4)
    write_tokenizer(model)
    text, output = tmp_path / "text.txt", tmp_path / "kl.json"
    text.write_text(words(random_tokens(300)))
    variants = ["unquantized", "weights-only", "int8", "int8-attention4"]
    sizes = ["--tokens", "200", "--window", "100"]
    kl.main([str(model), str(text), *sizes, "--output", str(output), "--variants", *variants])
    rows = json.loads(output.read_text())["variants"]
    unquantized, weights_only, int8, attention4 = (rows[name]["kl"] for name in variants)
    assert 0 < 5 * unquantized < weights_only < int8 < 1.5 * weights_only < attention4


@pytest.mark.cpu_mode
@pytest.mark.parametrize(
    ("scheme", "runs"), [("mxfp4", "MXFP4 x"), ("nvfp4", "NVFP4 x"), ("block-fp8", "from FP8")]
)
def test_a_rounded_copy_is_near_its_source(tmp_path, scheme, runs):
    source, tokens = write_model(tmp_path / "float", "granitemoe"), random_tokens(48)
    rounded_copy.write(str(source), scheme, tmp_path / "copy")
    with w4a8_engine(tmp_path / "copy") as llm:
        logprobs, layers = prompt_logprobs(llm, tokens), report(model_of(llm)).layers
    assert [runs in found for found in layers["routed experts"]] == [True]
    assert 0.005 < distance(logprobs, reference_logprobs(load_reference(source), tokens)) < 0.08
