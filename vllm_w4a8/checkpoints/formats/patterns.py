"""A config's lists of module patterns, matched within a budget of time and memory."""

import fnmatch
import math
import time
from collections.abc import Iterable
from typing import NoReturn

import regex

from ...errors import brief, refuse

# Groups, look-arounds and flags, but no recursion, and no verbose mode, in which `_size` could be misled.
_UNUSUAL = regex.compile(r"\(\?(?![:=!>#]|<[=!]|P[<=]|[aimsu-]+[:)])")
_SIMPLIFY = "Name the modules more simply in the config."


class Patterns:
    """Calling it gives the place of the first regular expression that matches a module's name, or None."""

    MOST_SIZE = 2**20
    MOST_SECONDS = 60.0  # of CPU time for the whole list, however many modules there are
    MOST_SECONDS_EACH = 1.0

    def __init__(self, texts: Iterable[str], anywhere: bool = False) -> None:
        """They match at the start of a name, or `anywhere` in it."""
        self.anywhere, self.seconds = anywhere, 0.0
        self.compiled: list[regex.Pattern[str]] = []
        self.found: dict[str, int | None] = {}
        size, start = 0.0, time.thread_time()
        for text in texts:
            if (size := size + _size(text)) > self.MOST_SIZE:
                refuse(f"patterns that are too large, up to {brief(text)}", _SIMPLIFY)
            try:
                if unusual := _UNUSUAL.search(text):
                    raise ValueError(f"unsupported extension at position {unusual.start()}")
                self.compiled.append(regex.compile(text, cache_pattern=False))
            except Exception as error:  # deep nesting and odd escapes raise several kinds
                refuse(f"the invalid pattern {brief(text)} ({error})", "Correct the config.")
            start = self._spend(start, text)

    @classmethod
    def containing(cls, names: Iterable[str]) -> "Patterns":
        return cls(map(regex.escape, names), anywhere=True)

    @classmethod
    def globs(cls, globs: Iterable[str]) -> "Patterns":
        return cls(fnmatch.translate(glob) if len(glob) < 1024 else _too_slow(glob) for glob in globs)

    def __call__(self, module: str) -> int | None:
        if module not in self.found:
            self.found[module] = self._find(module)
        return self.found[module]

    def match(self, module: str) -> bool:
        return self(module) is not None

    def _find(self, module: str) -> int | None:
        start = time.thread_time()
        for place, pattern in enumerate(self.compiled):
            try:
                found = (pattern.search if self.anywhere else pattern.match)(
                    module, timeout=self.MOST_SECONDS_EACH
                )
            except (TimeoutError, MemoryError):
                _too_slow(pattern.pattern)
            start = self._spend(start, pattern.pattern)
            if found:
                return place
        return None

    def _spend(self, start: float, text: str) -> float:
        now = time.thread_time()
        self.seconds += now - start
        return now if self.seconds <= self.MOST_SECONDS else _too_slow(text)


def _too_slow(text: str) -> NoReturn:
    refuse(f"patterns that take too long to match, such as {brief(text)}", _SIMPLIFY)


def _size(text: str) -> float:
    """At most, once compiled: `regex` writes out every repeat that is required."""
    counts = [float(count) + 1 for count in regex.findall(r"\{([0-9]+)", text)]
    return (len(text) + 8) * math.prod([*counts, *[2.0] * text.count(")+")])
