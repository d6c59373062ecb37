"""What Quark adds to the `awq` and `fp8` configs that it writes."""

from typing import Any

from .fields import check_known, field, one_of

FIELDS = {"pack_method", "export"}
_EXPORT = {"pack_method", "weight_format", "weight_merge_groups", "kv_cache_group", "min_kv_scale"}


def pack_method(config: dict[str, Any]) -> str | None:
    """None if another tool wrote the config."""
    export = field(config, "export", {})
    check_known(export, _EXPORT, "export")
    one_of(export, "weight_format", "real_quantized")
    source = export if config.get("pack_method") is None else config
    return one_of(source, "pack_method", "reorder", "order") if source else None
