"""eval/kl.py, on a tiny model."""

import json
import math

import pytest
import torch

from eval import kl
from tests.support.models import random_tokens, words, write_model, write_tokenizer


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


def test_text_from_a_data_set(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    folder = tmp_path / "rows"
    folder.mkdir()
    (folder / "test.jsonl").write_text('{"text": "one"}\n{"text": "two"}\n')
    assert kl.read_text(str(folder), "test") == "one\n\ntwo"
    with pytest.raises(SystemExit, match="did not load as a data set"):
        kl.read_text(str(folder), "train")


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
