"""Finds the files of calibration data, and reads each as rows or as one text."""

import bz2
import csv
import glob
import gzip
import json
import lzma
import re
import warnings
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import charset_normalizer

_JSON = (".jsonl", ".ndjson", ".jsonlines", ".json")
_CSV, _PARQUET, _ARROW = (".csv", ".tsv"), (".parquet", ".pq"), (".arrow",)
_COMPRESSED: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_NOT_READ = (".zip", ".tar", ".tgz", ".zst", ".7z", ".xlsx", ".xls", ".docx", ".pdf")
_SUFFIXES = (".txt", *_JSON, *_CSV, *_PARQUET, *_ARROW, *_COMPRESSED, *_NOT_READ)
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[sc]e)(\.\w+)?|(dataset_infos?|dataset_dict|state)\.json|cache-\w+\.arrow", re.IGNORECASE
)
_SPLITS = {"train": "train|training", "validation": "validation|valid|val|dev", "test": "test|testing|eval"}
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]  # given more, the library takes Windows-1252 for another
_HEAD = 2**20  # bytes that decide the encoding
_PIECE = 2**16  # characters, and then the rest of the line
_OPENS_AS_JSON = re.compile(r'[\s\[]*\{\s*"')
_READ_ERRORS = (OSError, EOFError, ValueError, RecursionError, csv.Error, lzma.LZMAError, zlib.error)


class Row(NamedTuple):
    place: str  # for messages
    value: Any
    whole: bool = False  # it is all that its file holds


def is_local(source: str) -> bool:
    """Whether it is a file or a folder of files. Anything else is a data set for `datasets` to resolve."""
    path = Path(source)
    if path.is_dir():
        card = path / "README.md"
        return not (card.is_file() and re.match(rb"(?s)---.*\nconfigs:", card.read_bytes()))
    named_as_file = path.is_absolute() or source.startswith((".", "~")) or path.suffix.lower() in _SUFFIXES
    if not path.is_file() and named_as_file and not Path(source.partition(":")[0]).is_dir():
        raise FileNotFoundError(f"the calibration data {source} is not a file")
    return path.is_file()


def files_in(folder: Path, split: str) -> list[Path]:
    """Every data file below a folder, but for those that are named for another split."""
    found = (path.relative_to(folder) for path in sorted(folder.rglob("*")) if not path.is_dir())
    names = [
        name.as_posix()
        for name in found
        if not _ABOUT_THE_DATA.fullmatch(name.name) and not any(p.startswith((".", "__")) for p in name.parts)
    ]

    def holding(words: str, before: str = r"[-_./\d]", after: str = r"[-_./\d]") -> set[str]:
        return {name for name in names if re.search(rf"(^|{before})({words})({after}|$)", name.lower())}

    any_split = "|".join(_SPLITS.values())
    wanted, named = holding(_SPLITS.get(split, re.escape(split.lower()))), holding(any_split)
    if named | wanted != set(names):  # these are not a data set's splits, so test-plan.txt is only a text
        named = holding(any_split, "/", r"[./]|[-_]?\d")
    if not (kept := [folder / name for name in names if name in wanted or name not in named]):
        raise ValueError(f"{folder} has no data for --split {split}. Its files are {names[:8]}.")
    return kept


def data_set_rows(source: str, split: str) -> Iterator[Row]:
    import datasets

    name, _, config = source.partition(":")
    try:
        yield from _numbered(datasets.load_dataset(name, config or None, split=split, streaming=True))
    except (OSError, ValueError, RuntimeError) as error:
        raise ValueError(f"{source} is not a file, and it did not load as a data set: {error}") from error


def read_file(path: Path) -> Iterator[Row | str]:
    """Its rows, or if it is plain text, the pieces of that. Only as much is read as is asked for."""
    try:
        yield from _read(path)
    except UnicodeError as error:
        raise ValueError(f"{path} mixes encodings ({error}). Save it as UTF-8.") from error
    except _READ_ERRORS as error:
        raise ValueError(f"cannot read {path}: {str(error).strip()}") from error


def pieces(text: TextIO) -> Iterator[str]:
    """A tokenizer takes over 100 bytes for each character that it is given at once. Words stay whole."""
    rest = ""
    while piece := rest + text.read(_PIECE) + (end := text.readline(_PIECE)):
        cut = piece.rfind(" ") if len(end) == _PIECE and not end.endswith("\n") else 0
        piece, rest = (piece[:cut], piece[cut:]) if cut > 0 else (piece, "")
        yield piece


def _read(path: Path) -> Iterator[Row | str]:
    opener = _COMPRESSED.get(path.suffix.lower(), open)
    suffix = (path if opener is open else path.with_suffix("")).suffix.lower()
    if suffix in _NOT_READ:
        raise ValueError(f"{suffix} files are not read. Unpack it, or save it as text, JSON, CSV or Parquet.")
    if suffix in _PARQUET + _ARROW:
        yield from _table_rows(path, suffix)
        return
    with opener(path, "rb") as file:
        encoding, head = _decode(file.read(_HEAD + 1))
    if encoding == "cp1252":
        warnings.warn(f"{path} is not UTF-8, and is read as Windows-1252", stacklevel=1)
    with opener(path, "rt", encoding=encoding) as text:
        if suffix in _CSV:
            yield from _csv_rows(path, encoding, head, "\t" if suffix == ".tsv" else ",")
        elif suffix in _JSON or _OPENS_AS_JSON.match(head):
            yield from _json_rows(text)
        else:
            yield from pieces(text)


def _decode(head: bytes) -> tuple[str, str]:
    """A file's encoding, and the text of its first bytes."""
    end = _HEAD
    while 0 < end < len(head) and head[end] >> 6 == 0b10:  # not in the middle of a character
        end -= 4
    match = charset_normalizer.from_bytes(
        head[:end], cp_isolation=_ENCODINGS, preemptive_behaviour=False
    ).best()
    if match is None or "\0" in str(match):
        raise ValueError("it is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    return "utf_8_sig" if match.encoding == "utf_8" else match.encoding, str(match)


def _table_rows(path: Path, suffix: str) -> Iterator[Row]:
    from datasets import IterableDataset

    if suffix in _ARROW:
        return _numbered(IterableDataset.from_file(str(path)).decode(False))
    return _numbered(IterableDataset.from_parquet(_pattern(path), batch_size=256).decode(False))


def _csv_rows(path: Path, encoding: str, head: str, usual: str) -> Iterator[Row]:
    """The header is read as a row. Every cell then stays a string, and a row that is too long is an error."""
    from datasets import Features, IterableDataset, Value

    if not (first := head.strip().splitlines()[:1]):
        return
    separator = max(usual + ",;\t|", key=first[0].count)
    numbers = [str(number) for number, _ in enumerate(next(csv.reader(first, delimiter=separator)))]
    table = IterableDataset.from_csv(
        _pattern(path),
        features=Features(dict.fromkeys(numbers, Value("string"))),
        names=numbers,
        sep=separator,
        encoding=encoding,
        na_filter=False,
        skipinitialspace=True,
        chunksize=1000,
    )
    rows = (list(row.values()) for row in table)
    header = next(rows)
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise ValueError(f"two columns are named {twice[0]!r}")
    unnamed = [column for column, name in enumerate(header) if column and not name]  # an index may come first
    for place, row, _ in _numbered(rows, 2):
        if any(row[column] for column in unnamed):
            raise ValueError(f"{place} has text in a column with no name. The first row must name them all.")
        if row != header:
            yield Row(place, {name: cell for name, cell in zip(header, row, strict=True) if name})


def _json_rows(text: TextIO) -> Iterator[Row]:
    """A value on each line, or one in all. The JSON reader of `datasets` takes only objects of one schema."""
    lines = ((number, line) for number, line in enumerate(text, 1) if line.strip())
    if (first := next(lines, None)) is None:
        return
    try:
        value = json.loads(first[1], strict=False)
    except json.JSONDecodeError:
        yield Row("", _parse(first[1] + text.read(), first[0]), whole=True)
        return
    second = next(lines, None)
    yield Row(f"line {first[0]}", value, whole=second is None)
    for number, line in chain([second], lines) if second else ():
        yield Row(f"line {number}", _parse(line.rstrip(), number))


def _parse(text: str, first_line: int) -> Any:
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        raise ValueError(f"line {first_line + error.lineno - 1} is not JSON ({error.msg})") from error


def _pattern(path: Path) -> str:
    return glob.escape(str(path.absolute()))


def _numbered(values: Iterable[Any], first: int = 1) -> Iterator[Row]:
    return (Row(f"row {number}", value) for number, value in enumerate(values, first))
