"""The documents in a file, a folder or a hub data set. The quantizer and the KL command both read these."""

import io
from collections.abc import Generator, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from .data_files import Row, data_set_rows, files_in, is_local, pieces, read_file
from .rows import RowReader

Texts = Generator[str | None, None, None]  # pieces of documents, with None after the last of each


class Part(NamedTuple):
    """A file or a data set. Nothing is read until its `texts` are."""

    size: int  # in bytes, if it is a file
    texts: Texts


class Corpus:
    def __init__(self, source: str, tokenizer: Any, columns: tuple[str, ...], split: str) -> None:
        self.source, self.tokenizer, self._columns, self._split = source, tokenizer, columns, split
        self._readers: list[RowReader] = []
        self.has_rows = False  # so far

    def parts(self) -> list[Part]:
        source, path = self.source, Path(self.source)
        if not is_local(source):
            return [Part(0, self._texts(source, data_set_rows(source, self._split)))]
        files = files_in(path, self._split) if path.is_dir() else [path]
        return [Part(file.stat().st_size, self._texts(str(file), read_file(file))) for file in files]

    def columns_used(self) -> list[str]:
        """So far."""
        return list({key: None for reader in self._readers for key in reader.used})

    def _texts(self, name: str, items: Iterable[Row | str]) -> Texts:
        self._readers.append(reader := RowReader(self.tokenizer, self._columns))
        in_folder, plain = name != str(Path(self.source)), False
        for item in items:
            if isinstance(item, str):
                if self._columns and not in_folder:
                    raise ValueError(f"{name} is read as plain text, which has no columns")
                plain = True
                yield item
                continue
            self.has_rows = True
            inner = reader.rows_in(item.value, self._split) if item.whole else None
            for row in [item] if inner is None else (Row(f"item {n}", v) for n, v in enumerate(inner, 1)):
                try:
                    text = reader.text(row.value)
                except ValueError as error:
                    raise ValueError(f"{', '.join(filter(None, (name, row.place)))}: {error}") from error
                # JSON can hold half of a surrogate pair.
                yield from pieces(io.StringIO(text.encode(errors="replace").decode()))
                yield None
        if plain and in_folder:
            yield None
        if reader.seen and not reader.used:
            raise ValueError(
                f"{name} has no text. Name the columns to read with --columns; there are {list(reader.seen)}"
            )
