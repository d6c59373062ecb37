"""GPTQModel's `dynamic`, in its GPTQ and AWQ exports: patterns that skip modules or change their fields."""

from collections.abc import Callable
from typing import Any

from ..scheme import Delegated, Scheme, StockConfig
from .fields import check_known, field, names
from .patterns import Patterns

_SKIP, _OVERRIDE = "-:", "+:"


class Rules:
    kv_cache: StockConfig | None = None

    def __init__(
        self, config: dict[str, Any], known: set[str], read: Callable[[dict[str, Any]], Scheme | Delegated]
    ) -> None:
        """`read` makes a scheme of the `known` fields."""
        check_known(config, known | {"dynamic", "modules_to_not_convert"})
        rules = field(config, "dynamic", {})
        self.default = read(config)
        self.rules = Patterns(rule[2:] if rule.startswith((_SKIP, _OVERRIDE)) else rule for rule in rules)
        self.schemes: list[Scheme | Delegated | None] = []
        for rule in rules:
            changes = {} if rule.startswith(_SKIP) else field(rules, rule, {})
            check_known(changes, known, f"the dynamic rule {rule[:100]!r}")
            self.schemes.append(None if rule.startswith(_SKIP) else read(config | changes))
        skipped = names(config, "modules_to_not_convert")  # parts of names, or from Quark, globs
        self.skipped = Patterns.containing(skipped), Patterns.globs(name for name in skipped if "*" in name)

    def covers(self, module: str) -> bool:
        return self._by_rule(module) is not None and not any(some.match(module) for some in self.skipped)

    def scheme(self, module: str) -> Scheme | Delegated:
        return self._by_rule(module) or self.default

    def _by_rule(self, module: str) -> Scheme | Delegated | None:
        place = self.rules(module)
        return self.default if place is None else self.schemes[place]
