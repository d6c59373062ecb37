"""An endless, seeded series of varied prompts, from a file of seeds.

A file has `prompts` by kind, whose `$slots` are filled at random, `systems` for half of the chats, and the
`tools` that prompts of that kind are offered. The kinds take turns, so that a few chats cover them all.
"""

import hashlib
import random
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from importlib.resources import files
from itertools import count
from string import Template
from typing import Any

import jinja2

CALIBRATION, COMPARISON = "calibration", "comparison"
# Some templates print the date. It is fixed, so that tomorrow's run gives today's tokens.
_DATE = "".join(f"|replace('%{code}', '{datetime(2026, 1, 15):%{code}}')" for code in "YymdBbAaHMS")
_CLOCK = "{% macro strftime_now(format) %}{{ format" + _DATE + " }}{% endmacro +%}"


@dataclass(frozen=True)
class Prompt:
    request: str
    system: str | None = None
    tools: list[dict[str, Any]] | None = None
    thinking: bool = False
    seed: int = 0  # for its answer


def digest(name: str) -> str:
    return hashlib.sha256(_text(name).encode()).hexdigest()


def series(name: str, seed: int) -> Iterator[Prompt]:
    seeds, draw = tomllib.loads(_text(name)), random.Random(seed)
    slots = _Slots({slot: _shuffled(values, draw) for slot, values in seeds["slots"].items()})
    # A kind's share follows its number of prompts.
    turns = sorted(
        ((place + 0.5) / len(texts), kind)
        for kind, texts in seeds["prompts"].items()
        for place in range(len(texts))
    )
    texts = {kind: _shuffled(values, draw) for kind, values in seeds["prompts"].items()}
    tools = [_tool(tool, **fields) for tool, fields in seeds.get("tools", {}).items()]
    for index in count():
        _, kind = turns[index % len(turns)]
        yield Prompt(
            request=Template(next(texts[kind])).substitute(slots),
            system=draw.choice(seeds["systems"]) if seeds["systems"] and draw.random() < 0.5 else None,
            tools=draw.sample(tools, len(tools)) if kind == "tools" else None,
            thinking=draw.random() < (0.75 if kind in ("maths", "reasoning") else 0.25),
            seed=draw.getrandbits(31),
        )


def tokens_of(prompt: Prompt, tokenizer: Any) -> list[int]:
    """Up to where the answer begins. A model without a chat template goes on from the bare request."""
    if not tokenizer.chat_template:
        return tokenizer(f"{prompt.request}\n\n").input_ids
    user = [{"role": "user", "content": prompt.request}]
    system = [{"role": "system", "content": prompt.system}] if prompt.system else []
    switches = {"enable_thinking": prompt.thinking, "thinking": prompt.thinking}  # templates read either
    for messages, tools in (system + user, prompt.tools), (user, None):  # some refuse systems or tools
        try:
            text = templated(tokenizer, messages, tools=tools, add_generation_prompt=True, **switches)
            return tokenizer(text, add_special_tokens=False).input_ids
        except (jinja2.TemplateError, TypeError) as error:
            refusal = error
    raise ValueError(f"the model's chat template refuses a user's plain message: {refusal}")


def templated(tokenizer: Any, messages: list[dict[str, Any]], **arguments: Any) -> str:
    template = _CLOCK + tokenizer.get_chat_template(tools=arguments.get("tools"))
    return tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False, **arguments)


class _Slots(dict[str, Any]):
    """Each mention of a slot takes its next value."""

    def __getitem__(self, slot: str) -> str:
        return next(super().__getitem__(slot))


def _shuffled(values: list[str], draw: random.Random) -> Iterator[str]:
    while True:
        yield from draw.sample(values, len(values))


def _tool(name: str, description: str, arguments: dict[str, str]) -> dict[str, Any]:
    properties = {
        key: {"type": kind, "description": key.replace("_", " ")} for key, kind in arguments.items()
    }
    parameters = {"type": "object", "properties": properties, "required": list(arguments)}
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }


def _text(name: str) -> str:
    return (files(__package__) / f"{name}.toml").read_text(encoding="utf-8")
