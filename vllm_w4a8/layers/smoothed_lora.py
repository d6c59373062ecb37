"""LoRA adapters on a checkpoint whose channels were rescaled. Each is corrected, left alone or refused.

Smoothing divides a norm's output by factors f, and multiplies the columns of its readers' weights by f. An
adapter that was made for the source model reads that output too, so the columns of its A need the same.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from vllm.config import ModelConfig
from vllm.lora.lora_weights import LoRALayerWeights
from vllm.transformers_utils.repo_utils import get_hf_file_bytes

from ..architectures import ATTENTION_NORM, MLP_NORM
from ..checkpoints.formats.awq import Awq
from ..checkpoints.scheme import Role, Scheme
from ..checkpoints.smoothing import FILE, Smoothing, short_name
from ..compat.adapters import on_each_adapter
from ..errors import NAME, RESTART, logger
from ..kernels.quant_types import INT8
from ..planning.plan import Plan

_BASE = "base_model_name_or_path"
_IN_A_LAYER = re.compile(r"(?:(?:model|language_model)\.)*layers\.(\d+)\.(.+)")
# The norm that a module reads, by the first pattern that fits its name in a decoder layer. PEFT calls stacked
# experts' gate and up `experts.base_layer`, and their down `experts`.
_READS = {
    r"linear_attn\..*|.*\.(o_proj|q_b_proj|kv_b_proj|down_proj|w2|output_linear|experts)": None,
    r"self_attn\.([qkv]_proj|qkv_proj|q_a_proj|kv_a_proj_with_mqa|fused_qkv_a_proj)": ATTENTION_NORM,
    r".*\.(gate_proj|up_proj|gate_up_proj|w1|w3|w13|input_linear|experts\.base_layer)": MLP_NORM,
    r".*\.(gate|router|router\.layer|shared_expert_gate)": MLP_NORM,
}
_RESCALING = re.compile(rb"(AWQ|SmoothQuant|LogarithmicEqualization|SpinQuant)Modifier")  # llm-compressor's


def watch_adapters(model: nn.Module, config: ModelConfig, plan: Plan) -> None:
    """The checkpoint is read now, because its folder may be overwritten while these weights are served."""
    if record := smoothing_of(config):
        on_each_adapter(model, _Correction(config.model, record))
    elif sign := _sign_of_rescaling(config, plan):
        on_each_adapter(model, _Refusal(config.model, sign))


def smoothing_of(config: ModelConfig) -> Smoothing | None:
    content = get_hf_file_bytes(FILE, config.model, config.revision)
    return None if content is None else Smoothing.loads(content)


def check_same_smoothing(first: Smoothing | None, config: ModelConfig) -> None:
    """For a reload: vLLM keeps the adapters that it has loaded, and those fit the first weights."""
    new = smoothing_of(config)
    if (first and first.layers) != (new and new.layers):
        raise ValueError(
            f"{NAME}: {config.model} is smoothed otherwise than the LoRA adapters are. {RESTART}"
        )


@dataclass(frozen=True)
class _Correction:
    checkpoint: str
    record: Smoothing

    def __call__(self, name: str, config: dict[str, Any], modules: Mapping[str, LoRALayerWeights]) -> None:
        if not self._is_for_the_source(name, str(config.get(_BASE) or "")):
            return
        for module, weights in modules.items():
            if factors := self._factors(name, module):
                if weights.lora_a is None or weights.lora_a.shape[-1] != len(factors):
                    raise ValueError(
                        f"{NAME}: in adapter {name}, {module} does not take {len(factors)} inputs"
                    )
                weights.lora_a = (weights.lora_a * torch.tensor(factors, device="cpu")).to(weights.lora_a)
        logger.info("%s: adapter %s is rescaled to fit this smoothed checkpoint", NAME, name)

    def _is_for_the_source(self, name: str, base: str) -> bool:
        if _same_model(base, self.checkpoint):
            return False
        if base and Path(base, FILE).is_file():
            if Smoothing.loads(Path(base, FILE).read_bytes()).layers == self.record.layers:
                return False  # a copy of this checkpoint
            raise ValueError(
                f"{NAME}: adapter {name} was made for {base}, which is smoothed by other factors than this "
                "checkpoint. Serve it on that one."
            )
        alike = short_name(base).lower() == short_name(self.checkpoint).lower() != self.record.source.lower()
        if base and alike and not Path(base, "config.json").is_file():
            raise ValueError(
                f"{NAME}: adapter {name} was made for {base}, which may be this smoothed checkpoint or its "
                f'source. In its adapter_config.json, set "{_BASE}" to "{self.checkpoint}" for the first, '
                f'or to "{self.record.source}" for the second.'
            )
        return True

    def _factors(self, name: str, module: str) -> list[float] | None:
        place = _IN_A_LAYER.fullmatch(module)
        if not place or int(place[1]) >= len(self.record.layers):
            return None
        for pattern, norm in _READS.items():
            if re.fullmatch(pattern, place[2]):
                return self.record.layers[int(place[1])].get(norm) if norm else None
        raise ValueError(
            f"{NAME}: adapter {name} changes {module}, and it is not known whether that reads a smoothed "
            "norm. Merge the adapter before quantizing, or quantize without --static-inputs int8."
        )


@dataclass(frozen=True)
class _Refusal:
    checkpoint: str
    sign: str

    def __call__(self, name: str, config: dict[str, Any], modules: Mapping[str, LoRALayerWeights]) -> None:
        if not _same_model(base := str(config.get(_BASE) or ""), self.checkpoint):
            raise ValueError(
                f"{NAME}: adapter {name} was made for {base or 'an unnamed model'}, and this checkpoint has "
                f"{self.sign}, so its channels were probably rescaled by factors that it does not record. "
                "An adapter for the original model would give wrong output. Merge it before quantizing, or "
                "serve it on a float or GPTQ checkpoint. If it was trained on this checkpoint, or nothing "
                f'was rescaled, set "{_BASE}" to "{self.checkpoint}" in its adapter_config.json.'
            )


def _same_model(base: str, checkpoint: str) -> bool:
    """By folder, or by the hub's name, which its cache spells `models--OWNER--NAME/snapshots/COMMIT`."""

    def forms(model: str) -> set[str]:
        cached = re.search(r"models--([^/]+)/snapshots/", model)
        return {str(Path(model).expanduser().resolve()), cached[1].replace("--", "/") if cached else model}

    return bool(base) and not forms(base).isdisjoint(forms(checkpoint))


def _sign_of_rescaling(config: ModelConfig, plan: Plan) -> str | None:
    """By the stored schemes: the option "activations" can drop static scales, but not undo the smoothing."""
    checkpoint = plan.checkpoint
    if checkpoint.declared is None:
        return None
    for scheme in filter(None, map(checkpoint.scheme_of, plan.parts)):
        if isinstance(checkpoint.format, Awq) or (isinstance(scheme, Scheme) and scheme.kept(Role.FACTORS)):
            return "AWQ weights"
        if scheme.activation and scheme.activation.static and scheme.activation.element == INT8:
            return "static INT8 input scales"
    if checkpoint.declared.get("transform_config"):
        return "rotated weights"
    step = _RESCALING.search(get_hf_file_bytes("recipe.yaml", config.model, config.revision) or b"")
    return f"{step[0].decode()} in its recipe.yaml" if step else None
