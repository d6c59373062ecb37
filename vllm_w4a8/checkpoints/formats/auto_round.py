"""AutoRound's own export: GPTQ's or AWQ's layout, with exceptions for single modules."""

from typing import Any

from ...errors import brief, refuse
from ..headers import Headers
from ..scheme import Delegated, Scheme, StockConfig
from .awq import awq_scheme
from .fields import check_known, entries, field, names, one_of
from .gptq import SHARED_FIELDS, TRUSTED, gptq_scheme
from .patterns import Patterns

# By `packing_format`: the version of GPTQ's layout, or None for AWQ's.
_VERSIONS = {
    **dict.fromkeys(("auto", "auto_round:auto_gptq", "auto_round:gptq"), "gptq"),
    **dict.fromkeys(("auto_round", "auto_round:gptqmodel"), "gptq_v2"),
    **dict.fromkeys(("auto_round:auto_awq", "auto_round:awq")),
}
_FIELDS = SHARED_FIELDS - {"checkpoint_format", "format"} | {"packing_format", TRUSTED}


class AutoRound:
    kv_cache: StockConfig | None = None

    def __init__(self, config: dict[str, Any], headers: Headers) -> None:
        check_known(config, _FIELDS | {"extra_config", "modules_to_not_convert"})
        exceptions = entries(config, "extra_config")
        for name, changes in exceptions.items():
            check_known(changes, _FIELDS, f"extra_config for {brief(name)}")
        self.default = _scheme(config)
        self.exceptions = {name: _scheme(config | changes) for name, changes in exceptions.items()}
        self.expressions = [name for name in exceptions if set(name) & set("*+?[(\\$")]
        self.patterns = Patterns(self.expressions, anywhere=True)
        self.skipped = Patterns.containing(names(config, "modules_to_not_convert"))

    def covers(self, module: str) -> bool:
        return self._find(module) is not None and not self.skipped.match(module)

    def scheme(self, module: str) -> Scheme | Delegated:
        return self._find(module) or self.default or refuse(f"no scheme for the quantized {module}")

    def _find(self, module: str) -> Scheme | Delegated | None:
        if module not in self.exceptions and (place := self.patterns(module)) is not None:
            module = self.expressions[place]
        return self.exceptions.get(module, self.default)


def _scheme(config: dict[str, Any]) -> Scheme | Delegated | None:
    if field(config, "bits", 4) >= 16:
        return None
    # Older exports name their packing in `backend`, which is otherwise a choice of kernel.
    older = config.get("packing_format") is None and field(config, "backend", "") in _VERSIONS
    version = _VERSIONS[one_of(config, "backend" if older else "packing_format", *_VERSIONS)]
    return gptq_scheme(config | {"checkpoint_format": version}) if version else awq_scheme(config)
