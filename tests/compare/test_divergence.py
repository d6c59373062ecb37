"""What is scored, and how."""

import math
import statistics

import pytest
import torch
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer

from tests.support.engine import engine
from tests.support.models import (
    load_reference,
    random_tokens,
    reference_logprobs,
    words,
    write_model,
    write_tokenizer,
)
from vllm_w4a8.compare import divergence, texts
from vllm_w4a8.compare.texts import Passage


def test_compare_is_the_divergence_from_the_first_table():
    expected = torch.tensor([[0.75, 0.25, 0], [0.9, 0.1, 0]])
    actual = torch.tensor([[0.4, 0.6, 0], [0.9, 0.1, 0]])
    kl = 0.75 * math.log(0.75 / 0.4) + 0.25 * math.log(0.25 / 0.6)
    assert divergence.compare(expected.log(), actual.log()) == pytest.approx((kl / 2, 0.5))


def test_a_passage_counts_by_its_tokens():
    values = [1.0, 2.0, 6.0]
    assert divergence.mean_and_error(values, [5] * 3) == pytest.approx(
        (3, statistics.stdev(values) / 3**0.5), abs=1e-5
    )
    assert divergence.mean_and_error(values, [2, 1, 1])[0] == 2.5


def test_windows_score_each_token_once():
    assert texts.cut_windows(list(range(9)), 6, 3) == [Passage([0, 1, 2, 3]), Passage([3, 4, 5, 6])]
    assert texts.cut_windows(list(range(6)), 9, 3, start=[0]) == [Passage([0, 1, 2, 3]), Passage([0, 4, 5])]


def test_only_the_answer_of_a_chat_is_scored(tmp_path):
    model, tokens = write_model(tmp_path, "llama"), random_tokens(30)
    first, second = texts.chats([tokens[:20], [3], [4]], [tokens[20:], [5, 6], [7]], 11)
    assert second == Passage([3, 5], 1)
    with engine(model, max_logprobs=-1) as llm:
        found = divergence.engine_logprobs(llm, first)
    torch.testing.assert_close(
        found, reference_logprobs(load_reference(model), tokens)[19:], atol=0.1, rtol=0
    )


def test_data_is_read_as_the_quantizer_reads_it(tmp_path):
    write_tokenizer(tmp_path, "w1 {% for m in messages %}w20 {{ m.content }} {% endfor %}")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path, bos_token="w1")
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("w1 $A", special_tokens=[("w1", 1)])
    (tmp_path / "chat.jsonl").write_text('{"messages": [{"role": "user", "content": "w3"}]}\n' * 2)
    assert texts.read_tokens(str(tmp_path / "chat.jsonl"), tokenizer, 4, (), "test") == [1, 20, 3] * 2
    (tmp_path / "a.txt").write_text(text := "w1 " + words(random_tokens(40_000)), encoding="utf-8-sig")
    tokens = texts.read_tokens(str(tmp_path / "a.txt"), tokenizer, 30_000, (), "test")
    assert tokens == tokenizer(text).input_ids
    with pytest.raises(FileNotFoundError, match="is not a file"):
        texts.read_tokens("typo.txt", tokenizer, 4, (), "test")
