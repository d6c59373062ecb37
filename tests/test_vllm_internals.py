"""The private names of vLLM's that the plugin relies on."""

import ast
import inspect
import pkgutil
from pathlib import Path

import vllm_w4a8

_MOE = "vllm.model_executor.layers.fused_moe"
_RUNNER, _EXPERTS = f"{_MOE}.runner.moe_runner", f"{_MOE}.modular_kernel:FusedMoEExpertsModular"
_LAYERS = "vllm.model_executor.layers"
_RELOAD = "vllm.model_executor.model_loader.reload"
_OP_INPUTS = "hidden_states, router_logits, shared_experts_input, input_ids"

# Each function, with the parameters that we pass. None: we only override it.
FUNCTIONS = {
    "vllm._custom_ops:cutlass_scaled_mm": "a, b, scale_a, scale_b, out_dtype, bias",
    f"{_RUNNER}:_resolve_layer_name": "layer_name",
    f"{_RUNNER}:_moe_forward": f"{_OP_INPUTS}, layer_name, hidden_dim_unpadded",
    f"{_RUNNER}:MoERunner._forward_impl": f"self, {_OP_INPUTS}",
    f"{_MOE}:RoutedExperts._expert_routing_tables": "self",
    f"{_RELOAD}.layerwise:_place_kernel_tensors": "layer, info",
    "vllm.model_executor.model_loader.tensorizer:_NoInitOrTensorImpl.context_manager": "",
    f"{_EXPERTS}._supports_current_device": None,
    f"{_EXPERTS}._supports_no_act_and_mul": None,
    f"{_EXPERTS}._supports_quant_scheme": None,
    f"{_EXPERTS}._supports_activation": None,
    f"{_EXPERTS}._supports_parallel_config": None,
}
# Each attribute that we set, with the function that reads it.
ATTRIBUTES = {
    "_ckpt_param_names": f"{_RELOAD}.direct:reloads_directly",
    "ark_linear": "vllm.lora.layers.utils:_get_lora_device",
    "_replace_quant_method": f"{_RUNNER}:MoERunner._replace_quant_method",
    "_forward_entry": f"{_RUNNER}:MoERunner.forward",
    "_input_quant_key": f"{_LAYERS}.fusion.quant_activation:get_input_quant_key",
    "_use_min_latency_gemm": "vllm.model_executor.models.deepseek_v2:DeepSeekV2FusedQkvAProjLinear.forward",
}


def test_vllm_still_has_the_private_names():
    moved = [
        f"{user} no longer reads {name}" for name, user in ATTRIBUTES.items() if name not in source(user)
    ]
    for path, parameters in FUNCTIONS.items():
        try:
            found = ", ".join(inspect.signature(pkgutil.resolve_name(path)).parameters)
        except (AttributeError, ImportError):
            moved.append(f"{path} is gone")
            continue
        if parameters not in (None, found):
            moved.append(f"{path} takes ({found}), not ({parameters})")
    assert not moved, "update vllm_w4a8/vllm_internals.py:\n" + "\n".join(moved)


def source(path):
    return inspect.getsource(pkgutil.resolve_name(path))


def private_names(path):
    """The underscored names that a file imports, or uses on anything but `self`."""
    names = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
            names.add(node.attr)
        elif isinstance(node, ast.ImportFrom) and (node.module or "").startswith("vllm"):
            names.update(node.module.split("."), (alias.name for alias in node.names))
    return {name for name in names if name.startswith("_") and not name.endswith("__")}


def test_one_module_uses_them_all():
    """CPU mode has its own table."""
    package = Path(vllm_w4a8.__file__).parent
    files = [
        path for folder in (".", "checkpoints", "model_patches") for path in (package / folder).glob("*.py")
    ]
    used = {path.name: names for path in files if (names := private_names(path))}
    assert used.keys() == {"vllm_internals.py"}, used
    assert [name for name in used["vllm_internals.py"] if name not in str([*FUNCTIONS, *ATTRIBUTES])] == []
