"""Turns a file or a hub data set into windows of calibration tokens."""

import codecs
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_POOL = 16  # windows are spread over this many times their number, so that they cover many documents
_FIRST_TOKENS = 1 / 16  # at most, of the tokens in the windows
_PIECE = 2**16  # characters of a text file that are tokenized at once
_COLUMNS = ("messages", "conversations", "conversation", "text", "content")
_ROLES = {"human": "user", "gpt": "assistant"}  # ShareGPT's names
_JSON, _PARQUET = (".jsonl", ".ndjson", ".json"), (".parquet", ".pq")
_NOT_READ = (".csv", ".tsv", ".arrow", ".gz", ".zst", ".zip", ".bz2", ".xz")

Row = tuple[str, Any]  # where it is, for messages, and what it holds


def read_windows(
    source: str,
    tokenizer: Any,
    samples: int,
    length: int,
    columns: tuple[str, ...] = (),
    split: str = "train",
) -> Tensor:
    """Token ids [samples, length]. Documents are packed end to end, so nothing is padded."""
    start = _start(tokenizer)
    width = length - len(start)
    tokens: list[int] = []
    for piece in _pieces(source, tokenizer, columns, split):
        tokens += piece
        if len(tokens) >= _POOL * samples * width:
            break
    available = len(tokens) // width
    if available < samples:
        raise ValueError(
            f"{source} has {len(tokens):,} tokens, and {samples} samples of {length} need "
            f"{samples * width:,}. Give more data, or lower --samples or --length."
        )
    firsts = (index * available // samples * width for index in range(samples))
    return torch.tensor([start + tokens[first : first + width] for first in firsts])


def first_tokens(windows: Tensor, tokenizer: Any) -> Tensor:
    """The windows' commonest tokens, as sequences [count, 1], unless every prompt begins with the same one.

    A model turns a prompt's first token into the attention sink that all the others lean on, and rounding
    errors can prevent that. The layers see other inputs there than anywhere else, and a window has only one.
    """
    tokens, counts = windows.unique(return_counts=True)
    count = 0 if _start(tokenizer) else int(windows.numel() * _FIRST_TOKENS)
    return tokens[counts.argsort(descending=True, stable=True)[:count], None]


def _start(tokenizer: Any) -> list[int]:
    """What the tokenizer puts before every prompt."""
    start = tokenizer("a").input_ids[:1]
    return start if start == [tokenizer.bos_token_id] else []


def _pieces(source: str, tokenizer: Any, columns: tuple[str, ...], split: str) -> Iterator[list[int]]:
    def encode(text: str) -> list[int]:
        return tokenizer(text, add_special_tokens=False, verbose=False).input_ids

    path = Path(source)
    suffix = path.suffix.lower()
    if not path.is_file():
        named_as_file = path.is_absolute() or suffix in (".txt", *_JSON, *_PARQUET, *_NOT_READ)
        if named_as_file and not path.is_dir():
            raise FileNotFoundError(f"the calibration data {source} is not a file")
        rows = _hub_rows(source, split)
    elif suffix in _NOT_READ:
        raise ValueError(f"{source}: {suffix} files are not read. Give plain text, JSONL or Parquet.")
    elif suffix in _PARQUET:
        rows = _parquet_rows(path)
    elif suffix in _JSON:
        rows = _json_rows(path)
    elif columns:
        raise ValueError(
            f"{source} is read as plain text, which has no columns. Name it .jsonl if it is that."
        )
    else:
        yield from map(encode, _text_pieces(path))
        return
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    for where, row in rows:
        try:
            text = _document(row, columns, tokenizer)
        except ValueError as error:
            raise ValueError(f"{source}, {where}: {error}") from error
        if text.strip():
            tokens = encode(text)
            yield tokens if end and end[0] in tokens[-2:] else tokens + end


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    with path.open("rb") as raw:
        wide = raw.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    # Bytes that do not decode become surrogates, so that the message can give their line.
    with path.open(encoding="utf-16" if wide else "utf-8-sig", errors="surrogateescape") as file:
        for number, line in enumerate(file, 1):
            if not _is_text(line):
                raise ValueError(f"{path}, line {number}: this is not UTF-8 text")
            yield number, line


def _is_text(text: str) -> bool:
    try:
        return b"\0" not in text.encode()
    except UnicodeEncodeError:
        return False


def _text_pieces(path: Path) -> Iterator[str]:
    piece = ""
    for _, line in _lines(path):
        piece += line
        if len(piece) > _PIECE:
            yield piece
            piece = ""
    yield piece


def _json_rows(path: Path) -> Iterator[Row]:
    """One value a line, or in a .json file, one array of them."""
    lines = ((number, line) for number, line in _lines(path) if line.strip())
    for index, (number, line) in enumerate(lines):
        whole = index == 0 and path.suffix.lower() == ".json" and line.lstrip().startswith("[")
        try:
            value = json.loads("".join(text for _, text in _lines(path)) if whole else line)
        except json.JSONDecodeError as error:
            where = f"line {error.lineno if whole else number}"
            raise ValueError(f"{path}, {where}: this is not JSON ({error.msg})") from error
        if whole:
            yield from ((f"item {item}", row) for item, row in enumerate(value, 1))
            return
        yield f"line {number}", value


def _parquet_rows(path: Path) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(256)
        rows = (row for batch in batches for row in batch.to_pylist())
        yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
    except pyarrow.ArrowException as error:
        raise ValueError(f"{path} is not a readable Parquet file: {error}") from error


def _hub_rows(source: str, split: str) -> Iterator[Row]:
    import datasets

    name, _, config = source.partition(":")
    try:
        rows = datasets.load_dataset(name, config or None, split=split, streaming=True)
    except (OSError, ValueError) as error:
        raise ValueError(f"{source} is not a file, and it did not load as a data set: {error}") from error
    yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _document(row: Any, columns: tuple[str, ...], tokenizer: Any) -> str:
    values = [row[name] for name in _choose(row, columns)] if isinstance(row, dict) else [row]
    text = "\n".join(_render(value, tokenizer) for value in values if value is not None)
    return text.encode(errors="replace").decode()  # JSON can hold half of a surrogate pair


def _choose(row: dict[str, Any], columns: tuple[str, ...]) -> tuple[str, ...]:
    if missing := [name for name in columns if name not in row]:
        raise ValueError(f"there is no column {missing[0]!r}, only {list(row)}")
    if columns:
        return columns
    known = [name for name in _COLUMNS if name in row]
    if known:
        return (next((name for name in known if row[name]), known[0]),)
    texts = [name for name, value in row.items() if isinstance(value, str) or value is None]
    if len(texts) != 1:
        raise ValueError(f"name the columns to read with --columns; there are {list(row)}")
    return (texts[0],)


def _render(value: Any, tokenizer: Any) -> str:
    import jinja2

    if isinstance(value, str):
        return value
    if not isinstance(value, list):
        raise ValueError(f"expected text or a list of chat messages, found {value!r:.60}")
    messages = [_message(item) for item in value]
    if not messages:
        return ""
    if not tokenizer.chat_template:
        raise ValueError("these are chat messages, and the model has no chat template")
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False)
    except (jinja2.TemplateError, TypeError) as error:
        raise ValueError(f"the model's chat template refuses these messages: {error}") from error


def _message(item: Any) -> dict[str, Any]:
    if isinstance(item, dict) and isinstance(item.get("from"), str) and "value" in item:
        item = {"role": _ROLES.get(item["from"], item["from"]), "content": item["value"]}
    if not isinstance(item, dict) or "role" not in item or not {"content", "tool_calls"} & item.keys():
        raise ValueError(f"a chat message needs a role and content, unlike {item!r:.60}")
    content = item.get("content") or ""
    if isinstance(content, list):
        content = "".join(part.get("text") or "" if isinstance(part, dict) else str(part) for part in content)
    return {key: value for key, value in item.items() if value is not None} | {"content": content}
