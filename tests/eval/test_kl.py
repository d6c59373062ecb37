"""eval/kl.py and the copies that it scores, on a tiny model."""

import json
import math

import pytest
import torch
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer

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


def test_compare_is_the_divergence_from_the_first_table():
    expected, actual = torch.tensor([[0.75, 0.25], [0.9, 0.1]]), torch.tensor([[0.4, 0.6], [0.9, 0.1]])
    divergence = 0.75 * math.log(0.75 / 0.4) + 0.25 * math.log(0.25 / 0.6)
    assert kl.compare(expected.log(), actual.log()) == pytest.approx((divergence / 2, 0.5))


def test_windows_score_each_token_once():
    assert kl.cut_windows(list(range(9)), scored=6, window=3) == [[0, 1, 2, 3], [3, 4, 5, 6]]
    with pytest.raises(SystemExit, match="too few"):
        kl.cut_windows(list(range(6)), scored=6, window=3)
    with pytest.raises(SystemExit, match="whole windows"):
        kl.cut_windows(list(range(9)), scored=7, window=3)


def test_data_is_read_as_the_quantizer_reads_it(tmp_path):
    write_tokenizer(tmp_path, "w1 {% for m in messages %}w20 {{ m.content }} {% endfor %}")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path, bos_token="w1")
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("w1 $A", special_tokens=[("w1", 1)])
    (tmp_path / "chat.jsonl").write_text('{"messages": [{"role": "user", "content": "w3"}]}\n' * 2)
    assert kl.read_tokens(str(tmp_path / "chat.jsonl"), tokenizer, 4, (), "test") == [1, 20, 3] * 2
    (tmp_path / "a.txt").write_text(text := "w1 " + words(random_tokens(40_000)), encoding="utf-8-sig")
    tokens = kl.read_tokens(str(tmp_path / "a.txt"), tokenizer, 30_000, (), "test")
    assert tokens == tokenizer(text).input_ids
    with pytest.raises(SystemExit, match="is not a file"):
        kl.read_tokens("typo.txt", tokenizer, 4, (), "test")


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
