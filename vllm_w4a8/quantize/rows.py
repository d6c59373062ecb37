"""Which columns of a row hold its text, and what text they make."""

import re
from typing import Any

from . import chats
from .chats import by_name, is_chat, name_of, unpacked

_CHATS, _TEXTS = ("messages", "conversations", "conversation"), ("text", "content")
_PROMPTS = ("instruction", "prompt", "question", "query", "problem", "user", "input", "inputs")
_ANSWERS = ("output", "outputs", "response", "completion", "answer", "solution", "assistant", "target")
_SYSTEMS, _CONTEXTS = ("system", "system_prompt"), ("input", "context")
# Never taken for the text, even if a row has nothing else.
_METADATA = re.compile(
    r"(.*[_-])?(id|uu?id|idx|index|hash|url|date|time|timestamp|category|label|tags?|score|type|lang|language)"
    r"|source|dataset|split|model|author|license|meta|metadata|(created|updated)(_at)?|unnamed:.*"
)
_NUMBER = re.compile(r"[-+\d.,:\s]+")


class RowReader:
    """For the rows of one file or data set."""

    def __init__(self, tokenizer: Any, columns: tuple[str, ...]) -> None:
        self._tokenizer, self._columns = tokenizer, columns
        self.used: dict[str, None] = {}  # the columns that have given text, in order
        self.seen: dict[str, None] = {}

    def rows_in(self, value: Any, split: str) -> list[Any] | None:
        """Given all that a file holds, the rows in it. None if it is one row itself."""
        if isinstance(value, dict) and not by_name(value).keys() & map(name_of, (*self._columns, *_CHATS)):
            lists = {key: item for key, item in value.items() if isinstance(item, list) and item}
            lists = {key: item for key, item in lists.items() if not _METADATA.fullmatch(name_of(key))}
            if by_name(value).keys().isdisjoint((*_TEXTS, *_ANSWERS)) and (split in lists or len(lists) == 1):
                value = lists.get(split) or lists.popitem()[1]
                return None if is_chat(value) else value
        return value if isinstance(value, list) and not is_chat(value) else None

    def text(self, row: Any) -> str:
        if not isinstance(row, dict):
            return self._render(row, {})
        self.seen |= dict.fromkeys(row)
        if self._columns:
            return "\n".join(self._render(self._take(row, key), row) for key in self._asked(row))
        filled = {name_of(key): key for key, value in row.items() if _is_filled(value)}
        named = [filled[name] for name in _CHATS if name in filled][:1]
        talks = named or [key for key in filled.values() if is_chat(unpacked(row[key]))]
        texts = [filled[name] for name in _TEXTS if name in filled]
        if named or (texts and not talks):
            return self._render(self._take(row, (named or texts)[0]), row)
        if turns := _exchange(row):
            return self._render_exchange(row, *turns)
        if talks:
            return self._render(self._take(row, _only(talks, row)), row)
        others = [key for name, key in filled.items() if not _is_metadata(name, row[key])]
        known = {*_CHATS, *_TEXTS, *map(name_of, self.used)}
        if not others or by_name(row).keys() & known - filled.keys():
            return ""  # the column that holds the text is empty here
        # An empty column may be the one that later rows fill, and other rows may have shown which one it is.
        empty = [key for key in row if name_of(key) not in filled and not _METADATA.fullmatch(name_of(key))]
        rivals = list(self.used) or empty
        return self._render(self._take(row, _only([*others, *rivals], row)), row)

    def _asked(self, row: dict[str, Any]) -> list[str]:
        keys = {name_of(key): key for key in row}
        if missing := [name for name in self._columns if name_of(name) not in keys]:
            raise ValueError(f"there is no column {missing[0]!r}, only {list(row)}")
        found = (name if name in row else keys[name_of(name)] for name in self._columns)
        return [key for key in found if row[key] is not None]

    def _take(self, row: dict[str, Any], key: str) -> Any:
        self.used[key] = None
        return chat if is_chat(chat := unpacked(row[key])) else row[key]

    def _optional(self, row: dict[str, Any], names: tuple[str, ...]) -> Any:
        keys = (key for key in row if name_of(key) in names and _is_filled(row[key]))
        return next((self._take(row, key) for key in keys), None)

    def _render_exchange(self, row: dict[str, Any], prompt: list[str], answer: list[str]) -> str:
        """A user's turn and the assistant's. For a model without a chat template, they are joined."""
        messages: list[chats.Message] = []
        plain = not self._tokenizer.chat_template
        for role, keys in ("user", prompt), ("assistant", answer):
            values = [self._take(row, key) for key in keys if _is_filled(row[key])]
            if len(values) == 1 and is_chat(values[0]):
                messages, plain = messages + values[0], False
            elif values:
                parts = (row[key] for key in keys if _is_filled(row[key]))
                messages.append({"role": role, "content": "\n\n".join(map(_scalar, parts))})
        if plain and messages:
            return "\n".join(filter(None, (self._optional(row, _SYSTEMS), *(m["content"] for m in messages))))
        return self._render(messages, row)

    def _render(self, value: Any, row: dict[str, Any]) -> str:
        if isinstance(value, str) or value is None:
            if value and re.match(r"\[\{'(role|content|from|value)':", value):
                raise ValueError("these chat messages are in Python's notation. Save them as JSON.")
            return value or ""
        if not isinstance(value, list):
            raise ValueError(f"expected text or a list of chat messages, found {value!r:.60}")
        if all(isinstance(item, str) for item in value):
            return "\n".join(value)
        messages = [chats.message(item) for item in value]
        if messages[0]["role"] != "system" and (system := self._optional(row, _SYSTEMS)):
            messages.insert(0, {"role": "system", "content": _scalar(system)})
        tools = unpacked(self._optional(row, ("tools",)))
        return chats.render(messages, tools if isinstance(tools, list) else None, self._tokenizer)


def _exchange(row: dict[str, Any]) -> tuple[list[str], list[str]] | None:
    """The columns of a prompt and of its answer, if no others could be those."""
    keys = {name_of(key): key for key in row}
    prompts, answers = ([name for name in names if name in keys] for names in (_PROMPTS, _ANSWERS))
    if len(answers) > 1:
        answers = [name for name in answers if _is_filled(row[keys[name]])] or answers[:1]
    if not prompts or len(answers) != 1 or not set(prompts[1:]) <= set(_CONTEXTS):
        return None
    prompt = dict.fromkeys((prompts[0], *(name for name in _CONTEXTS if name in keys)))
    return [keys[name] for name in prompt], [keys[answers[0]]]


def _only(keys: list[str], row: dict[str, Any]) -> str:
    if len(set(map(name_of, keys))) > 1:
        raise ValueError(f"name the columns to read with --columns; there are {list(row)}")
    return keys[0]


def _is_filled(value: Any) -> bool:
    return bool(value.strip()) if isinstance(value, str) else value not in (None, [], {})


def _is_metadata(name: str, value: Any) -> bool:
    if isinstance(value, str) and _NUMBER.fullmatch(value):
        return True
    return not isinstance(value, str | list | dict) or bool(_METADATA.fullmatch(name))


def _scalar(value: Any) -> str:
    if isinstance(value, list | dict):
        raise ValueError(f"expected text or a list of chat messages, found {value!r:.60}")
    return str(value)
