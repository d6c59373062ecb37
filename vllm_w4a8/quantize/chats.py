"""Chat messages as data sets hold them, and as a chat template wants them."""

import json
from typing import Any

from ..generation.prompts import templated

Message = dict[str, Any]

_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_ROLES |= {"function_call": "assistant", "observation": "tool"}


def by_name(row: dict[str, Any]) -> dict[str, Any]:
    """With the keys as `name_of` spells them."""
    return {name_of(key): value for key, value in row.items()}


def name_of(key: str) -> str:
    return key.strip().lower().replace(" ", "_")


def unpacked(value: Any) -> Any:
    """A list of objects that a table's cell holds as JSON. Anything else stays as it is."""
    if isinstance(value, str) and value[:64].lstrip("[ \n").startswith('{"') and value.startswith("["):
        return _parsed(value)
    return value


def is_chat(value: Any) -> bool:
    if not (isinstance(value, list) and value and isinstance(value[0], dict)):
        return False
    keys = by_name(value[0]).keys()
    return keys >= {"from", "value"} or ("role" in keys and bool(keys & {"content", "tool_calls"}))


def message(item: Any) -> Message:
    """From OpenAI's form or ShareGPT's."""
    fields = by_name(item) if isinstance(item, dict) else {}
    fields = {key: value for key, value in fields.items() if value is not None}
    role, content = fields.pop("from", fields.get("role")), fields.pop("value", fields.get("content", ""))
    if not isinstance(role, str) or not by_name(item).keys() & {"content", "value", "tool_calls"}:
        raise ValueError(f"a chat message needs a role and content, unlike {item!r:.60}")
    if isinstance(content, list):
        content = "".join(part.get("text") or "" if isinstance(part, dict) else str(part) for part in content)
    elif not isinstance(content, str):
        content = json.dumps(content, ensure_ascii=False)
    if calls := fields.pop("tool_calls", None):  # templates ask whether the key is there
        fields["tool_calls"] = unpacked(calls)
    return fields | {"role": _ROLES.get(name_of(role), name_of(role)), "content": content}


def render(messages: list[Message], tools: Any, tokenizer: Any) -> str:
    """Most templates take a call's arguments as a mapping, as vLLM gives them. Some join them as a string."""
    import jinja2

    if not tokenizer.chat_template:
        raise ValueError("these are chat messages, and the model has no chat template")
    errors = []
    for form in [_with_parsed_calls(each) for each in messages], messages:
        try:
            return templated(tokenizer, form, tools=tools or None)
        except (jinja2.TemplateError, TypeError) as error:
            errors.append(error)
    raise ValueError(f"the model's chat template refuses these messages: {errors[0]}") from errors[0]


def _with_parsed_calls(item: Message) -> Message:
    def parsed(call: Any) -> Any:
        if not isinstance(call, dict):
            return call
        if "function" in call:
            return call | {"function": parsed(call["function"])}
        return call | {"arguments": _parsed(call.get("arguments") or {})}

    calls = item.get("tool_calls")
    return item | {"tool_calls": [parsed(call) for call in calls]} if isinstance(calls, list) else item


def _parsed(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError:
        return value
