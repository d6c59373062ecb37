"""Reads PTX into a list of statements."""

import functools
import re
from typing import NamedTuple

_STATEMENT = re.compile(r"\s*(?:[{}]|(?P<label>[\w$]+):(?!:)|(?P<text>[^;]*);)")
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s]+")
_SHARED = re.compile(r"(\.extern )?\.shared \.align (\d+) \.b8 ([\w$]+)\[(\d*)\]")


class Statement(NamedTuple):
    guard: str | None  # a predicate, with "!" if it is negated
    name: str
    modifiers: tuple[str, ...]
    operands: tuple[str, ...]
    registers: dict[str, str]  # the types that are declared here, by name or by numbered name's prefix


class Entry(NamedTuple):
    statements: list[Statement]
    labels: dict[str, int]
    symbols: dict[str, int]  # addresses, each in its own space
    dynamic_shared: int  # where that starts
    most_threads: int


def _symbols(text, name):
    symbols, end = {f"{name}_param_0": 0}, 0
    for _, alignment, symbol, size in sorted(_SHARED.findall(text)):  # the dynamic one comes last
        symbols[symbol] = end = -(-end // int(alignment)) * int(alignment)
        end += int(size or 0)
    return symbols, end


@functools.cache
def entry(ptx, name):
    head, *kernels = re.sub(r"//.*", "", ptx).split(".visible .entry ")
    (kernel,) = (text for text in kernels if text.startswith(f"{name}("))
    signature, body = kernel.split("{", 1)
    statements, labels, registers = [], {}, {}
    for match in _STATEMENT.finditer(body):
        if match["label"]:
            labels[match["label"]] = len(statements)
        if not (text := match["text"]):
            continue
        guard, opcode, operands = re.match(r"(?:@(\S+)\s+)?(\S+)(.*)", text, re.DOTALL).groups()
        if opcode == ".reg":
            kind, *names = _OPERAND.findall(operands)
            registers = registers | {each.partition("<")[0]: kind[1:] for each in names}
        elif not opcode.startswith("."):
            first, *modifiers = opcode.split(".")
            operands = tuple(_OPERAND.findall(operands))
            statements.append(Statement(guard, first, tuple(modifiers), operands, registers))
    bound = re.search(r"\.maxntid (\d+)", signature)
    return Entry(statements, labels, *_symbols(head + body, name), int(bound[1]) if bound else 1024)
