"""Calibration data as people save it."""

import json

import pyarrow
import pyarrow.parquet
import pytest
import torch
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from tests.support.models import words, write_tokenizer
from tests.support.quantizer import TEMPLATE
from vllm_w4a8.quantize.calibration import first_tokens, read_windows

CHAT = [{"role": "user", "content": "w3"}, {"role": "assistant", "content": [{"type": "text", "text": "w4"}]}]
SHARE_GPT = [{"from": "human", "value": "w3"}, {"from": "gpt", "value": "w4"}]


@pytest.fixture
def tokenizer(tmp_path):
    write_tokenizer(tmp_path / "tokenizer", TEMPLATE)
    return AutoTokenizer.from_pretrained(tmp_path / "tokenizer")


def lines(*rows):
    return "\n".join(map(json.dumps, rows)).encode()


def read(tmp_path, tokenizer, name, content, columns=()):
    (tmp_path / name).write_bytes(content)
    return read_windows(str(tmp_path / name), tokenizer, 2, 2, columns).flatten().tolist()


@pytest.mark.parametrize(
    "name, content, columns",
    [
        ("plain", b"w10 w3\nw11 w4", ()),
        ("windows.txt", b"\xef\xbb\xbfw10 w3\r\n\r\nw11 w4\r\n", ()),
        ("wide.txt", "w10 w3\r\nw11 w4".encode("utf-16"), ()),
        ("a.JSONL", b'\xef\xbb\xbf{"text": "w10 w3"}\r\n\r\n{"text": null}\r\n{"text": "w11 w4"}\r\n', ()),
        ("a.jsonl", lines({"id": 1, "body": "w10 w3 w11 w4"}), ()),
        ("a.jsonl", lines("w10 w3", "w11 w4"), ()),
        ("a.jsonl", lines({"answer": "w11 w4", "question": "w10 w3"}), ("question", "answer")),
        ("a.jsonl", lines({"prompt": "w9", "messages": CHAT}), ()),
        ("a.jsonl", lines({"conversations": SHARE_GPT}), ()),
        ("a.jsonl", lines(CHAT), ()),
        ("a.json", json.dumps([{"text": "w10 w3"}, {"text": "w11 w4"}], indent=1).encode(), ()),
    ],
)
def test_files(tmp_path, tokenizer, name, content, columns):
    assert read(tmp_path, tokenizer, name, content, columns) == [10, 3, 11, 4]


def test_parquet(tmp_path, tokenizer):
    rows = [{"messages": [{"role": "user", "content": "w3"}, {"role": "assistant", "content": "w4"}]}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert read_windows(str(tmp_path / "a.parquet"), tokenizer, 1, 4).tolist() == [[10, 3, 11, 4]]


def test_a_data_set(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    (tmp_path / "rows").mkdir()
    (tmp_path / "rows" / "validation.jsonl").write_bytes(lines({"text": "w5 w6"}))
    assert read_windows(str(tmp_path / "rows"), tokenizer, 1, 2, split="validation").tolist() == [[5, 6]]
    with pytest.raises(ValueError, match="did not load as a data set"):
        read_windows(str(tmp_path / "rows"), tokenizer, 1, 2)


def test_windows_are_spread_out_and_start_as_prompts_do(tmp_path, tokenizer):
    backend = tokenizer.backend_tokenizer
    backend.post_processor = TemplateProcessing(single="w1 $A", special_tokens=[("w1", 1)])
    with_start = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="w1")
    (tmp_path / "a.txt").write_text(words(range(20, 32)))
    assert read_windows(str(tmp_path / "a.txt"), with_start, 2, 3).tolist() == [[1, 20, 21], [1, 26, 27]]


@pytest.mark.parametrize(
    "name, content, columns, message",
    [
        ("a.txt", b"w3 w4 w5", (), "has 3 tokens, and 2 samples of 2 need 4"),
        ("a.txt", b"", (), "has 0 tokens"),
        ("a.txt", b"w3\ncaf\xe9", (), "line 2: this is not UTF-8"),
        ("a.txt", b"w3", ("text",), "plain text, which has no columns"),
        ("a.csv", b"text\nw3", (), ".csv files are not read"),
        ("a.parquet", b"w3 w4 w5 w6", (), "not a readable Parquet file"),
        ("a.jsonl", b'{"text": "w3"}\n\n{"text": "w4', (), "line 3: this is not JSON"),
        ("a.jsonl", lines({"text": "w3"}, {"text": 7}), (), "line 2: expected text"),
        ("a.jsonl", lines({"q": "w3", "a": "w4"}), (), r"line 1: .*--columns; there are \['q', 'a'\]"),
        ("a.jsonl", lines({"q": "w3"}), ("body",), "line 1: there is no column 'body'"),
        ("a.jsonl", lines({"messages": [{"content": "w3"}]}), (), "line 1: a chat message needs a role"),
    ],
)
def test_bad_data_is_named(tmp_path, tokenizer, name, content, columns, message):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read(tmp_path, tokenizer, name, content, columns)


def test_chat_needs_a_template(tmp_path, tokenizer):
    tokenizer.chat_template = None
    with pytest.raises(ValueError, match="no chat template"):
        read(tmp_path, tokenizer, "a.jsonl", lines(CHAT))


def test_a_missing_file_is_not_looked_for_on_the_hub(tokenizer):
    with pytest.raises(FileNotFoundError, match=r"typo\.jsonl is not a file"):
        read_windows("typo.jsonl", tokenizer, 1, 2)


def test_common_tokens_also_begin_prompts_unless_the_tokenizer_begins_them(tokenizer):
    windows = torch.tensor([7] * 10 + [9] * 16 + [3, 4, 5, 6, 8, 8]).view(2, 16)
    assert first_tokens(windows, tokenizer).tolist() == [[9], [7]]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("w1 $A", special_tokens=[("w1", 1)])
    tokenizer.bos_token = "w1"
    assert first_tokens(windows, tokenizer).shape == (0, 1)
