"""AutoRound's own export: GPTQ's or AWQ's layout, with exceptions for single modules."""

from typing import Any

from .awq import awq_scheme
from .common import field, refuse
from .gptq import gptq_scheme
from .headers import Headers
from .patterns import Patterns
from .scheme import Foreign, Scheme

# By `packing_format`: the version of GPTQ's layout, or None for AWQ's.
_VERSIONS = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round": "gptq_v2",
    "auto_round:auto_awq": None,
}


class AutoRound:
    kv_cache: Foreign | None = None

    def __init__(self, config: dict[str, Any], headers: Headers) -> None:
        exceptions = field(config, "extra_config", {})
        self.default = _scheme(config)
        self.exceptions = {name: _scheme(config | field(exceptions, name, {})) for name in exceptions}
        self.expressions = [name for name in exceptions if set(name) & set("*+?[(\\$")]
        self.patterns = Patterns(self.expressions, anywhere=True)

    def covers(self, module: str) -> bool:
        return self._find(module) is not None

    def scheme(self, module: str) -> Scheme | Foreign:
        return self._find(module) or self.default or refuse(f"no scheme for the quantized {module}")

    def _find(self, module: str) -> Scheme | Foreign | None:
        if module not in self.exceptions and (place := self.patterns(module)) is not None:
            module = self.expressions[place]
        return self.exceptions.get(module, self.default)


def _scheme(config: dict[str, Any]) -> Scheme | Foreign | None:
    if field(config, "bits", 4) >= 16:
        return None
    if (kind := field(config, "data_type", "int")) != "int":
        refuse(f"data_type {kind!r}")
    if (packing := field(config, "packing_format", "auto_round:auto_gptq")) not in _VERSIONS:
        refuse(f"packing_format {packing!r}")
    version = _VERSIONS[packing]
    return gptq_scheme(config | {"checkpoint_format": version}) if version else awq_scheme(config)
