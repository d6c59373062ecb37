"""Rotations. Those in the weights need nothing more. The others may have no tensor to show them."""

from typing import Any, NoReturn

from ...errors import brief, refuse
from .fields import check_known, entries, field

FIELDS = {"rotation", "rotation_config", "hadamard_config", "spinquant_config", "transform_config"}
_IN_WEIGHTS = ("weight_input", "weight_output")
_SPINQUANT = {
    *("algorithm", "r1", "r2", "r3", "r4", "online_r1_rotation", "rotation_size", "trainable_rotation"),
    *("random_r1", "random_r2", "random_r3", "random_r4", "head_dim", "hidden_size", "intermediate_size"),
}


def check_rotations(config: dict[str, Any]) -> None:
    # GPTQModel's turns each down projection's input, and AutoRound's every linear's.
    for key in filter(config.get, ("rotation", "rotation_config", "hadamard_config")):
        _at_run_time(key)
    if spin := field(config, "spinquant_config", {}):
        check_known(spin, _SPINQUANT, "spinquant_config")
        online_r1 = field(spin, "r1", True) and field(spin, "online_r1_rotation", True)
        if online_r1 or spin.get("r3") or spin.get("r4"):
            _at_run_time("spinquant_config")
    _check_transforms(field(config, "transform_config", {}))


def _check_transforms(config: dict[str, Any]) -> None:
    """compressed-tensors lists where each one applies."""
    check_known(config, {"config_groups"}, "transform_config")
    for name, group in entries(config, "config_groups").items():
        where = f"transform_config's group {brief(name)}"
        check_known(group, {"type", "apply", "randomize", "requires_grad", "head_dim", "precision"}, where)
        for place in field(group, "apply", []):
            place = field({"apply": place}, "apply", {})
            check_known(place, {"targets", "location", "inverse", "ignore"}, where)
            if place.get("location") not in _IN_WEIGHTS:
                _at_run_time(f"location {brief(place.get('location'))} in {where}")


def _at_run_time(what: str) -> NoReturn:
    refuse(f"{what}, which turns activations at run time", "Quantize it with rotations of the weights only.")
