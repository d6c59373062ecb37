"""The back ends: the checkpoint that each is given, and the settings that make vLLM choose it."""

from dataclasses import dataclass, field
from typing import Any

GROUP = 128
INT4_BITS = 4 + 16 / GROUP  # with its share of a 16-bit scale

_WEIGHTS = {
    4: {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": GROUP},
    8: {"num_bits": 8, "type": "float", "symmetric": True, "strategy": "channel"},
}


@dataclass(frozen=True)
class Backend:
    weight_bits: int  # INT4 in groups, FP8 per channel, or BF16
    activations: str  # "int8", "fp8" or "bf16"
    kernel: str | None = None  # vLLM's --moe-backend or --linear-backend; None is this plugin
    static: bool = False
    options: dict[str, Any] = field(default_factory=dict)  # the plugin's
    attention: bool = False  # a model's attention projections are stored and run as its experts are

    @property
    def stored_bits(self) -> float:
        return INT4_BITS if self.weight_bits == 4 else self.weight_bits

    @property
    def wants_minus_eight(self) -> bool:
        """Humming recodes weights that lack -8, which is faster with FP8 and slower with 16-bit inputs."""
        return self.kernel == "humming" and self.activations == "bf16"

    def _int8_by_environment(self, experts: bool) -> bool:
        """On a GPU, vLLM has no compressed-tensors scheme for INT4 x INT8 experts."""
        return experts and self.kernel == "humming" and self.activations == "int8"

    def environment(self, experts: bool) -> dict[str, str]:
        if self._int8_by_environment(experts):
            return {"VLLM_HUMMING_INPUT_QUANT_CONFIG": '{"dtype": "int8"}'}
        # Otherwise vLLM gives Humming's linears 16-bit inputs wherever the weights are in groups.
        strict = not experts and self.kernel == "humming" and self.activations != "bf16"
        return {"VLLM_STRICT_QUANT_SCHEME": "1"} if strict else {}

    def model_fields(self, experts: bool) -> dict[str, Any]:
        """What the checkpoint's config.json says about quantization."""
        if self.weight_bits == 16:
            return {}
        inputs = None
        if self.activations != "bf16" and not self._int8_by_environment(experts):
            inputs = {
                "num_bits": 8,
                "type": "int" if self.activations == "int8" else "float",
                "symmetric": True,
                "strategy": "tensor" if self.static else "token",
                "dynamic": not self.static,
            }
        group = {"targets": ["Linear"], "weights": _WEIGHTS[self.weight_bits], "input_activations": inputs}
        config = {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized" if self.weight_bits == 4 else "float-quantized",
            "config_groups": {"group_0": group},
            "ignore": ["lm_head", r"re:.*mlp\.gate$", *([] if self.attention else [r"re:.*self_attn\..*"])],
        }
        return {"quantization_config": config}

    def engine_arguments(self, experts: bool, on_gpu: bool) -> dict[str, Any]:
        if self.kernel is None:
            return {"quantization": "w4a8_moe", "additional_config": {"w4a8_moe": self.options}}
        if not on_gpu and self.weight_bits == 16:  # CPU mode has one kernel for these
            return {}
        linears = not experts or (self.attention and self.weight_bits == 4)
        return {
            name: self.kernel
            for name, used in (("moe_backend", experts), ("linear_backend", linears))
            if used
        }


BACKENDS = {
    "ours-int8": Backend(4, "int8"),
    "ours-fp8": Backend(4, "fp8"),
    "ours-fp8-static": Backend(4, "fp8", static=True),
    "ours-int8-triton": Backend(4, "int8", options={"kernels": "triton"}),
    "ours-int8-unhoisted": Backend(4, "int8", options={"hoist": False}),
    "humming-w4a16": Backend(4, "bf16", "humming"),
    "humming-w4a8-int8": Backend(4, "int8", "humming"),
    "humming-w4a8-fp8": Backend(4, "fp8", "humming"),
    "cutlass-w4a8-fp8": Backend(4, "fp8", "cutlass"),
    "marlin-w4a16": Backend(4, "bf16", "marlin"),
    "machete-w4a16": Backend(4, "bf16", "machete"),
    "fp8-w8a8": Backend(8, "fp8", "triton"),
    "bf16": Backend(16, "bf16", "triton"),
}


def is_ours(name: str) -> bool:
    return name.startswith("ours-")
