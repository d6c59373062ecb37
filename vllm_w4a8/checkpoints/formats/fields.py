"""The fields of a `quantization_config`, with their types checked."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from ...errors import brief, refuse
from ...kernels.quant_types import INT4, GroupShape, QuantType
from ..scheme import Delegated, Scheme

_LARGEST_GROUP = 2**20


def field(config: Mapping[str, Any], key: str, default: Any) -> Any:
    """A field of the default's type. One that is null or absent gives the default."""
    value = config.get(key)
    if value is not None and type(value) is not type(default):
        refuse(f"{key}={brief(value)}", f"It must be a {type(default).__name__}; correct the config.")
    return default if value is None else value


def check_known(config: Mapping[str, Any], known: Collection[str], where: str = "its config") -> None:
    """`known` are the fields that are read or harmless. Any other might change what the tensors mean."""
    for key, value in config.items():
        if key not in known and value is not False and value not in (None, "", [], {}):
            refuse(
                f"the unknown field {brief(key)} = {brief(value)} in {where}",
                "If it does not change what the tensors mean, remove it: from the checkpoint's config, "
                "or from a copy that you pass as --hf-overrides '{\"quantization_config\": ...}'.",
            )


def one_of(config: Mapping[str, Any], key: str, *allowed: str) -> str:
    """In lower case. The first is the default."""
    if (value := field(config, key, allowed[0]).lower()) not in allowed:
        refuse(f"{key} {brief(value)}")
    return value


def entries(config: Mapping[str, Any], key: str) -> dict[str, dict[str, Any]]:
    """A field that maps names to configs."""
    found = field(config, key, {})
    return {name: field(found, name, {}) for name in found}


def names(config: Mapping[str, Any], key: str) -> list[str]:
    found = field(config, key, [])
    if not all(isinstance(name, str) for name in found):
        refuse(f"{key}={brief(found)}", "It must be a list of names; correct the config.")
    return found


def group_size(config: Mapping[str, Any], default: int = 128, multiple: int = 1) -> int | None:
    """None for one scale a channel, which the formats write as -1."""
    size = field(config, "group_size", default)
    if size != -1 and (not 0 < size <= _LARGEST_GROUP or size % multiple):
        refuse(f"group_size {brief(size)}, which is not a multiple of {multiple} up to {_LARGEST_GROUP}")
    return None if size == -1 else size


def block_shape(config: Mapping[str, Any], key: str) -> GroupShape:
    block = field(config, key, [])
    if len(block) != 2 or not all(type(size) is int and 0 < size < 2**16 for size in block):
        refuse(f"{key}={brief(block)}", "It must be two sizes; correct the config.")
    return GroupShape(*block)


def int4_type(config: Mapping[str, Any], default: int = 128) -> QuantType:
    return QuantType.grouped(INT4, group_size(config, default, multiple=32))


def sole(schemes: Iterable[Scheme | Delegated]) -> Scheme | Delegated | None:
    """The scheme, if all are the same."""
    first, *others = schemes
    return first if all(other == first for other in others) else None
