from types import SimpleNamespace

import pytest
import torch

from vllm_w4a8.kernels.runtime import device
from vllm_w4a8.kernels.runtime.nvrtc import Target

acting_capability = device.acting_capability.__wrapped__


@pytest.mark.parametrize(
    ("setting", "real", "expected"),
    [
        ("", 90, (90, "sm_90a", 227)),
        ("", 120, (120, "sm_120", 99)),
        ("8.0", 90, (80, "sm_90", 163)),
        ("8.6", 90, (86, "sm_90", 99)),
    ],
)
def test_hopper_can_run_an_older_generations_code(monkeypatch, setting, real, expected):
    monkeypatch.setenv("W4A8_CAPABILITY", setting)
    target = Target.for_card(acting_capability(real), real)
    assert (*target, target.shared_bytes // 1024) == expected


@pytest.mark.parametrize(("setting", "real"), [("80", 90), ("12.0", 90), ("8.0", 86)])
def test_any_other_setting_is_refused(monkeypatch, setting, real):
    monkeypatch.setenv("W4A8_CAPABILITY", setting)
    with pytest.raises(ValueError, match=f"W4A8_CAPABILITY can be .* it is '{setting}'"):
        acting_capability(real)


def test_a_card_whose_driver_reports_no_rates_still_has_some(monkeypatch):
    found = SimpleNamespace(memory_clock_rate=0, memory_bus_width=256, clock_rate=0, multi_processor_count=48)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda given: found)
    monkeypatch.setattr(device, "capability", lambda given: 121)
    assert min(device.card.__wrapped__(torch.device("cuda"))) > 0
