"""Calibration data as people save it."""

import gzip
import json
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest
import torch
from datasets import Dataset, DatasetDict
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from tests.support.models import words, write_tokenizer
from tests.support.quantizer import TEMPLATE, put
from vllm_w4a8.quantize.calibration import first_tokens, windows_of
from vllm_w4a8.quantize.corpus import Corpus

CHAT = [{"role": "user", "content": "w3"}, {"role": "assistant", "content": [{"type": "text", "text": "w4"}]}]
SHARE_GPT = [{"from": "human", "value": "w3"}, {"from": "gpt", "value": "w4"}]


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)


@pytest.fixture
def tokenizer(tmp_path):
    write_tokenizer(tmp_path / "tokenizer", TEMPLATE)
    return AutoTokenizer.from_pretrained(tmp_path / "tokenizer")


def read_windows(source, tokenizer, samples, length, columns=()):
    return windows_of(Corpus(source, tokenizer, columns, "train"), samples, length, as_answers=False)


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
        ("a.jsonl", lines({"id": "w9", "category": "w8", "timestamp": "w7", "chat": CHAT}), ()),
        ("a.jsonl", lines({"title": "w9", "dialog": json.dumps(CHAT)}), ()),
        (
            "a.jsonl",
            lines({"id": "w9", "body": "w10 w3"}, {"id": "w9", "body": None}, {"body": "w11 w4"}),
            (),
        ),
        ("a.jsonl", lines({"Messages": [{"Role": "User", "Content": "w3"}, SHARE_GPT[1]]}), ()),
        ("a.jsonl", lines({"Q": "w10 w3", "A": "w11 w4"}), ("q", "a")),
        ("a.jsonl", lines({"instruction": "w3", "input": "", "output": "w4"}), ()),
        ("a.jsonl", lines({"prompt": "w3", "completion": "w4"}), ()),
        ("a.jsonl", lines({"prompt": CHAT[:1], "completion": CHAT[1:]}), ()),
        ("a.jsonl", lines({"response": "w4", "prompt": "w3", "topic": "w9"}), ()),
        ("a.jsonl", lines({"messages": CHAT}).decode().encode("utf-16"), ()),
        ("a.txt", lines({"messages": CHAT}), ()),
        ("a.jsonlines", lines("w10 w3", "w11 w4"), ()),
        ("a.json", json.dumps(CHAT, indent=1).encode(), ()),
        ("a.json", json.dumps({"version": "w9", "data": [{"messages": CHAT}]}, indent=1).encode(), ()),
        ("a.json", json.dumps({"test": ["w9"], "train": ["w10 w3", "w11 w4"]}).encode(), ()),
        ("a.jsonl.gz", gzip.compress(lines({"messages": CHAT}), mtime=0), ()),
        ("a.txt.gz", gzip.compress(b"w10 w3\nw11 w4", mtime=0), ()),
        ("a.csv.gz", gzip.compress(b'ID,Text\n1,"w10\nw3"\n2,w11 w4\n', mtime=0), ()),
        ("a [1].csv", b"\xef\xbb\xbfQuestion;Answer\r\nw3;w4\r\n;\r\n", ()),
        ("a.tsv", "n\tbody\n1\tw10 w3 w11 w4\n".encode("utf-16"), ()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files(tmp_path, tokenizer, name, content, columns):
    assert read(tmp_path, tokenizer, name, content, columns) == [10, 3, 11, 4]


def test_parquet(tmp_path, tokenizer):
    rows = [{"messages": [{"role": "user", "content": "w3"}, {"role": "assistant", "content": "w4"}]}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert read_windows(str(tmp_path / "a.parquet"), tokenizer, 1, 4).tolist() == [[10, 3, 11, 4]]


def test_a_data_set_saved_to_disk(tmp_path, tokenizer):
    splits = {name: Dataset.from_dict({"text": [name]}) for name in ("train", "test")}
    DatasetDict(splits).save_to_disk(tmp_path / "saved")
    assert documents(tmp_path / "saved", tokenizer) == ("train|", ["text"])


def documents(path, tokenizer, split="train"):
    corpus = Corpus(str(path), tokenizer, (), split)
    text = "".join("|" if piece is None else piece for part in corpus.parts() for piece in part.texts)
    return text, corpus.columns_used()


def test_a_data_set_s_folder_is_read_by_split(tmp_path, tokenizer):
    rows = tmp_path / "rows"
    put(rows, {"data/validation.jsonl": lines({"text": "w5 w6"}), "my_test.jsonl": lines({"text": "w7"})})
    assert documents(rows, tokenizer, "validation") == ("w5 w6|", ["text"])
    with pytest.raises(ValueError, match="no data for --split train"):
        documents(rows, tokenizer)
    put(rows, {"README.md": b"---\nconfigs:\n- config_name: one\n  data_files: my_test.jsonl\n---\n"})
    assert documents(rows, tokenizer) == documents(f"{rows}:one", tokenizer) == ("w7|", ["text"])
    with pytest.raises(ValueError, match="did not load as a data set"):
        documents(f"{rows}:two", tokenizer)


def test_each_file_of_a_folder_is_a_document_or_rows(tmp_path, tokenizer):
    files = {"a.txt": b"w3\nw4", "my training.txt": b"w5", "sub/b.jsonl": lines("w6"), "test-plan.md": b"w7"}
    put(tmp_path / "data", files | {".git/HEAD": b"w9", "README.md": b"w9", "test.txt": b"w9"})
    tokenizer.eos_token = "w2"
    assert read_windows(str(tmp_path / "data"), tokenizer, 1, 9).tolist() == [[3, 4, 2, 5, 2, 6, 2, 7, 2]]


def test_a_large_file_does_not_crowd_out_the_others(tmp_path, tokenizer):
    put(tmp_path / "data", {"a.txt": b"w3 " * 5000, "b.txt": b"w4 " * 500})
    assert read_windows(str(tmp_path / "data"), tokenizer, 2, 2).tolist() == [[3, 3], [4, 4]]


def test_windows_1252(tmp_path, tokenizer):
    text = "The \u201cna\u00efve\u201d caf\u00e9 sells bread for 5 \u20ac in the morning."
    put(tmp_path, {"a.txt": text.encode("cp1252"), "a.csv": f"text\n{text}".encode("cp1252")})
    with pytest.warns(UserWarning, match="read as Windows-1252"):
        assert [documents(tmp_path / name, tokenizer)[0] for name in ("a.txt", "a.csv")] == [text, text + "|"]


def test_a_long_line_is_read_only_as_far_as_needed_and_in_whole_words(tmp_path, tokenizer):
    (tmp_path / "a.txt").write_text("w345\u2003 " * 3_000_000)
    tracemalloc.start()
    windows = read_windows(str(tmp_path / "a.txt"), tokenizer, 1, 40)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 12e6 and windows.shape == (1, 40)
    (tmp_path / "b.txt").write_text("w34 w5 " * 40_000)
    assert read_windows(str(tmp_path / "b.txt"), tokenizer, 1, 80_000).tolist() == [[34, 5] * 40_000]


def test_an_exchange_takes_its_system_prompt_and_input(tmp_path, tokenizer):
    row = {"System": "w5", "Instruction": "w3", "Input": "w6", "Output": 42, "id": "w9"}
    put(tmp_path, {"a.jsonl": lines(row)})
    tokenizer.chat_template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    text, columns = documents(tmp_path / "a.jsonl", tokenizer)
    assert text == "<system>w5<user>w3\n\nw6<assistant>42|" and set(columns) == row.keys() - {"id"}
    tokenizer.chat_template = None
    assert documents(tmp_path / "a.jsonl", tokenizer)[0] == "w5\nw3\n\nw6\n42|"


@pytest.mark.parametrize(
    "arguments, expected",
    [
        ("{% for k, v in arguments | items %}{{ k }}={{ v }}{% endfor %}", "city=Oslo"),
        ("{{ arguments | tojson }}", '{"city": "Oslo"}'),
        ("{{ '>' + arguments }}", '>{"city":"Oslo"}'),
    ],
)
def test_a_tool_call_s_arguments_reach_the_template_as_it_wants_them(
    tmp_path, tokenizer, arguments, expected
):
    call = {"type": "function", "function": {"name": "weather", "arguments": '{"city":"Oslo"}'}}
    messages = [{"role": "assistant", "content": None, "tool_calls": [call]}]
    put(tmp_path, {"a.jsonl": lines({"messages": messages, "tools": json.dumps([{"name": "weather"}])})})
    start = "{% set arguments = messages[0].tool_calls[0].function.arguments %}{{ tools[0].name }} "
    tokenizer.chat_template = start + arguments
    assert documents(tmp_path / "a.jsonl", tokenizer) == (f"weather {expected}|", ["messages", "tools"])


def test_three_windows_in_four_are_answers_in_the_chat_template(tmp_path, tokenizer):
    tokenizer.chat_template = "w10 {{ 'w11' if add_generation_prompt }}"
    (tmp_path / "a.txt").write_text(words(range(20, 36)))
    corpus = Corpus(str(tmp_path / "a.txt"), tokenizer, (), "train")
    answers = [[10, 11, first, first + 1] for first in (20, 24, 28)]
    assert windows_of(corpus, 4, 4).tolist() == [*answers, [32, 33, 34, 35]]
    assert windows_of(corpus, 4, 4, as_answers=False).flatten().tolist() == list(range(20, 36))
    with pytest.warns(UserWarning, match="template takes 2 tokens, over half of --length"):
        assert windows_of(corpus, 1, 3).tolist() == [[20, 21, 22]]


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
        ("a.txt", bytes(range(256)), (), "not text in UTF-8"),
        ("a.txt.gz", gzip.compress(b"w3 w4 w5 w6", mtime=0)[:-9], (), "ended before"),
        ("a.csv", b"Report,\nid,text\n1,w3", (), "row 2 has text in a column with no name"),
        ("a.zip", b"PK", (), "Unpack it"),
        ("a.jsonl", lines({"id": "w3", "n": 4}), (), r"no text.*\['id', 'n'\]"),
        ("a.jsonl", lines({"chosen": CHAT, "rejected": CHAT}), (), r"--columns; .*'chosen', 'rejected'"),
        ("a.jsonl", lines({"text": "w3"}, {"title": "w4"}), (), r"line 2: .*--columns"),
        ("a.jsonl", lines({"problem": "w3", "solution": "w4", "answer": "w5"}), (), "--columns"),
        ("a.csv", f'messages\n"{CHAT}"'.encode(), (), "row 2: .* Python's notation"),
        ("a.txt", b"w3", ("text",), "plain text, which has no columns"),
        ("a.csv", b"text\nw3, w4", (), "Expected 1 fields in line 2"),
        ("a.parquet", b"w3 w4 w5 w6", (), "Parquet magic bytes"),
        ("a.jsonl", b'{"text": "w3"}\n\n{"text": "w4', (), "line 3 is not JSON"),
        ("a.jsonl", lines({"text": "w3"}, {"text": 7}), (), "line 2: expected text"),
        ("a.jsonl", lines({"q": "w3", "a": "w4"}), (), r"line 1: .*--columns; there are \['q', 'a'\]"),
        ("a.jsonl", lines({"q": "w3"}), ("body",), "line 1: there is no column 'body'"),
        ("a.jsonl", lines({"messages": [{"content": "w3"}]}), (), "line 1: a chat message needs a role"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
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
