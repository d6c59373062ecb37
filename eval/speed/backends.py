"""The back ends: the checkpoint that each is given, and the settings that make vLLM choose it."""

import json
from dataclasses import dataclass, field
from typing import Any

GROUP = 128
BITS = {"int4": 4 + 16 / GROUP, "mxfp4": 4 + 8 / 32, "nvfp4": 4 + 8 / 16}  # with a weight's share of a scale

_WEIGHTS = {
    4: {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group"},
    8: {"num_bits": 8, "type": "float", "symmetric": True, "strategy": "channel"},
}
_FORMATS = {4: "pack-quantized", 8: "float-quantized"}
_FP4_CONFIGS = {  # stock vLLM gives the first DeepSeek-V4's method
    "mxfp4": {"quant_method": "fp8", "activation_scheme": "dynamic", "store_dtype": "mxfp4"},
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, "ignore": ["lm_head"]},
}
_IN_FLOATS = [
    "lm_head",
    r"re:.*mlp\.(gate|shared_expert_gate)$",
    r"re:.*linear_attn\.(conv1d|in_proj_[ab]+)$",
]
# The layers that the plugin's option `attention_bits` is for.
_BESIDE_EXPERTS = (
    r"re:.*(self_attn\.\w+_proj|linear_attn\.(in_proj_[qkvz]+|out_proj)|shared_experts?\.\w+_proj)$"
)
_HUMMING_TYPES = {"int8": "int8", "fp8": "float8e4m3"}


@dataclass(frozen=True)
class Backend:
    weight_bits: int  # 4 in `form`, FP8 per channel, or BF16
    activations: str  # "int8", "fp8" or "bf16"
    kernel: str | None = None  # vLLM's --moe-backend or --linear-backend; None is this plugin
    static: bool = False
    options: dict[str, Any] = field(default_factory=dict)  # the plugin's
    attention: bool = False  # a model's attention projections are stored and run as its experts are
    fp8_attention: bool = False  # they, and shared experts, are stored in FP8 and get FP8 inputs
    form: str = "int4"  # a key of `BITS`
    group: int = GROUP  # of INT4

    @property
    def stored_bits(self) -> float:
        return BITS[self.form] if self.weight_bits == 4 else self.weight_bits

    @property
    def eight_bits(self) -> bool:
        """Whether it gives a model's attention 8 bits."""
        return self.fp8_attention or self.options.get("attention_bits") == 8

    @property
    def may_be_humming(self) -> bool:
        """That is vLLM's own choice on Hopper."""
        return self.kernel in ("humming", "auto")

    @property
    def wants_minus_eight(self) -> bool:
        """Humming recodes weights that lack -8, which is faster with FP8 and slower with 16-bit inputs."""
        return self.may_be_humming and (self.activations, self.form) == ("bf16", "int4")

    def _inputs_by_environment(self, experts: bool) -> bool:
        """vLLM has no scheme for INT4 x INT8 experts, and its FP8 one takes few shapes. FP4 has none."""
        return experts and self.kernel == "humming" and self.activations != "bf16"

    def environment(self, experts: bool) -> dict[str, str]:
        if self._inputs_by_environment(experts):
            return {
                "VLLM_HUMMING_INPUT_QUANT_CONFIG": json.dumps({"dtype": _HUMMING_TYPES[self.activations]})
            }
        # Otherwise vLLM gives Humming's linears 16-bit inputs wherever the weights are in groups.
        strict = not experts and self.kernel == "humming" and self.activations != "bf16"
        return {"VLLM_STRICT_QUANT_SCHEME": "1"} if strict else {}

    def model_fields(self, experts: bool) -> dict[str, Any]:
        """What the checkpoint's config.json says about quantization."""
        if self.weight_bits == 16:
            return {}
        if self.form != "int4":
            return {"quantization_config": _FP4_CONFIGS[self.form]}
        groups, ignore = {"group_0": self._group(experts)}, list(_IN_FLOATS)
        if self.fp8_attention:
            own = {"targets": [_BESIDE_EXPERTS], "format": _FORMATS[8]}
            groups["group_1"] = Backend(8, "fp8")._group(experts=False) | own
        elif not self.attention:
            ignore.append(_BESIDE_EXPERTS)
        config = {
            "quant_method": "compressed-tensors",
            "format": _FORMATS[self.weight_bits],
            "config_groups": groups,
            "ignore": ignore,
        }
        return {"quantization_config": config}

    def _group(self, experts: bool) -> dict[str, Any]:
        inputs = None
        if self.activations != "bf16" and not self._inputs_by_environment(experts):
            inputs = {
                "num_bits": 8,
                "type": "int" if self.activations == "int8" else "float",
                "symmetric": True,
                "strategy": "tensor" if self.static else "token",
                "dynamic": not self.static,
            }
        weights = _WEIGHTS[self.weight_bits] | ({"group_size": self.group} if self.weight_bits == 4 else {})
        return {"targets": ["Linear"], "weights": weights, "input_activations": inputs}

    def engine_arguments(self, experts: bool, on_gpu: bool) -> dict[str, Any]:
        if self.kernel is None:
            options = self.options | ({} if self.form == "int4" else {"activations": self.activations})
            return {"quantization": "w4a8_moe", "additional_config": {"w4a8_moe": options}}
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
    "ours-int8-8bit": Backend(4, "int8", options={"attention_bits": 8, "head_bits": 8}),
    "humming-w4a16": Backend(4, "bf16", "humming"),
    "humming-w4a8-int8": Backend(4, "int8", "humming"),
    "humming-w4a8-fp8": Backend(4, "fp8", "humming"),
    "cutlass-w4a8-fp8": Backend(4, "fp8", "cutlass"),
    "marlin-w4a16": Backend(4, "bf16", "marlin"),
    "machete-w4a16": Backend(4, "bf16", "machete"),
    "triton-w4a16": Backend(4, "bf16", "triton"),
    "flashinfer-w4a16": Backend(4, "bf16", "flashinfer_cutlass"),
    "stock": Backend(4, "bf16", "auto"),  # whatever vLLM chooses
    "stock-fp8-attention": Backend(4, "bf16", "auto", fp8_attention=True),
    "humming-w4a8-int8-fp8-attention": Backend(4, "int8", "humming", fp8_attention=True),
    "fp8-w8a8": Backend(8, "fp8", "triton"),
    "bf16": Backend(16, "bf16", "triton"),
}


def is_ours(name: str) -> bool:
    return name.startswith("ours-")
