"""Every name of vLLM's that the plugin relies on. On a new release, the first test lists what has moved."""

import ast
import inspect
import logging
import pkgutil
import re
from collections import defaultdict
from functools import cache
from pathlib import Path

import pytest
from vllm import ModelRegistry

from tests.support.source import modules
from vllm_w4a8.architectures import HOISTS
from vllm_w4a8.compat.cpu_patches import REPLACEMENTS

pytestmark = pytest.mark.cpu_mode

_LAYERS, _MODELS = "vllm.model_executor.layers", "vllm.model_executor.models"
_MOE, _LOADER = f"{_LAYERS}.fused_moe", "vllm.model_executor.model_loader"
_RUNNER, _RELOAD = f"{_MOE}.runner.moe_runner", f"{_LOADER}.reload"
_OP_INPUTS = "hidden_states, router_logits, shared_experts_input, input_ids"

# The functions that we call by position or replace, with their parameters.
SIGNATURES = {
    "vllm._custom_ops:cutlass_scaled_mm": "a, b, scale_a, scale_b, out_dtype, bias",
    f"{_RUNNER}:_resolve_layer_name": "layer_name",
    f"{_RUNNER}:_moe_forward": f"{_OP_INPUTS}, layer_name, hidden_dim_unpadded",
    f"{_RUNNER}:MoERunner._forward_impl": f"self, {_OP_INPUTS}",
    f"{_RUNNER}:MoERunner._maybe_apply_routed_scale_to_output": "self, shared_output, fused_output",
    f"{_MOE}:RoutedExperts._expert_routing_tables": "self",
    f"{_RELOAD}.layerwise:_place_kernel_tensors": "layer, info",
    f"{_LOADER}:DefaultModelLoader._prepare_weights": "self, model_name_or_path, subfolder, revision, "
    "fall_back_to_pt, allow_patterns_overrides",
    f"{_LOADER}:RunaiModelStreamerLoader._prepare_weights": "self, model_name_or_path, revision",
    f"{_LOADER}.weight_utils:get_quant_config": "model_config, load_config",
    "vllm.lora.worker_manager:WorkerLoRAManager._load_adapter": "self, lora_request",
    f"{_LOADER}.base_loader:BaseModelLoader.create_model": "self, vllm_config, model_config, prefix",
}
# Where vLLM must still use the names that we only set, override, or look for with a default.
USED_IN = {
    f"{_RELOAD}.direct:reloads_directly": "_ckpt_param_names",
    "vllm.lora.layers.utils:_get_lora_device": "ark_linear qweight",
    f"{_RUNNER}:MoERunner": "_replace_quant_method _forward_entry",
    f"{_RUNNER}:MoERunner.forward": "_maybe_apply_routed_scale_to_output",
    f"{_RUNNER}:MoERunner._forward_impl": "_shared_experts",
    f"{_MOE}.runner.shared_experts:SharedExperts": "_layer",
    f"{_LAYERS}.fusion.quant_activation:get_input_quant_key": "_input_quant_key requires_unquantized_input",
    f"{_MODELS}.deepseek_v2": "_use_min_latency_gemm use_sequence_parallel_moe",
    f"{_MODELS}.qwen3_next": "use_attn_reduce_scatter_for_moe",
    "vllm.models.qwen3_5.nvidia.model": "Qwen3_5RMSNorm forward_fused reduce_inputs",
    f"{_LAYERS}.quantization.fp8": "fp8_linear weight_quant_key activation_quant_key",
    f"{_MOE}.router.gate_linear": "allow_cublas_router_gemm",
    f"{_MOE}.modular_kernel": "_supports_current_device _supports_no_act_and_mul _supports_quant_scheme "
    "_supports_activation _supports_parallel_config",
    f"{_LOADER}.default_loader": "get_all_weights enable_weights_track secondary_weights "
    "allow_patterns_overrides",
    f"{_LOADER}.weight_utils": "process_weights_after_loading dummy_weight_value",
    "vllm.v1.engine.core": "_initialize_kv_caches step_with_batch_queue",
    f"{_RELOAD}.lifecycle": "_weight_update_active",
    f"{_RELOAD}.direct": "_direct_reload_begun",
    f"{_MODELS}.utils:AutoWeightsLoader": "_load_param",
    "vllm.models.qwen4_exp.nvidia.ngram_embedding": "ple_embedding_dtype",
    f"{_MODELS}.gemma4:Gemma4Router": "routing_function per_expert_scale",
    f"{_MODELS}.llama4": "supports_moe_loading",
}
# The classes of objects that vLLM hands us, where we import nothing from their modules.
HANDED_OVER = [
    *(f"vllm.config.{name}" for name in ("vllm", "model", "parallel", "compilation", "offload", "load")),
    *(f"vllm.config.{name}" for name in ("cache", "speculative", "kernel", "aux_output", "weight_transfer")),
    "vllm.config.quantization",
    f"{_MOE}.routed_experts",
    f"{_MOE}.expert_map_manager",
    f"{_RELOAD}.types",
    "vllm.distributed.eplb.eplb_state",
    "vllm.distributed.parallel_state",
    "vllm.v1.engine.llm_engine",
    "vllm.lora.lora_model",
    "vllm.v1.engine.core_client",
    "vllm.v1.engine.output_processor",
    "vllm.v1.kv_cache_interface",
]
# `compat/releases.py` reads these with a default, because only one release has each.
IN_ONE_RELEASE = {"lora_base_layer_prefix", "initial_placement"}


@cache
def trees():
    return {name: ast.parse(path.read_text()) for name, path in modules().items()}


def words_in(path):
    found = pkgutil.resolve_name(path)
    code = Path(found.__file__).read_text() if inspect.ismodule(found) else inspect.getsource(found)
    return set(re.findall(r"\w+", code))


def vllm_imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and not node.level and node.module.partition(".")[0] == "vllm":
            yield from ((node.module, alias.name) for alias in node.names)


def attributes_read(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
            yield node.attr
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            yield from (argument.value for argument in node.args[1:2] if isinstance(argument, ast.Constant))


def our_own_names():
    names = {
        "moe_and_norm",
        "moe_summed",
        "norm_rows",
        "quantize_blocks",
        "w13_values",
        "w2_values",
        "answer_tokens",
        "prompt_tokens",
    }  # made from strings
    names.add("__self__")  # Python's
    for node in (node for tree in trees().values() for node in ast.walk(tree)):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        if isinstance(node, ast.ClassDef | ast.Module):
            fields = (
                n
                for line in node.body
                if isinstance(line, ast.Assign | ast.AnnAssign)
                for n in ast.walk(line)
            )
            names.update(n.id for n in fields if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store))
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            names.add(node.attr)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("set_parameter", "set_optional"):
            names.add(getattr(node.args[1], "value", None))
    return names


def names_of_libraries():
    """Those of the modules and the common types that the source uses besides vLLM."""
    paths = """builtins:str builtins:dict builtins:list builtins:set builtins:type re:Match
        collections:Counter builtins:Exception huggingface_hub:HfApi vllm_w4a8.planning.layers:Part
        pathlib:Path contextvars:ContextVar logging:Logger argparse:ArgumentParser traceback:FrameSummary
        difflib:SequenceMatcher _hashlib:HASH torch:Tensor torch.nn:Module torch:dtype torch:Generator
        torch:Tag torch.nn.functional torch.compiler torch.distributed torch.library torch._ops:OpOverload
        torch.cuda torch.fx:Graph torch.fx:Node torch.fx.node"""
    for node in (node for tree in trees().values() for node in ast.walk(tree)):
        if isinstance(node, ast.Import):
            paths += "".join(f" {alias.name}" for alias in node.names if alias.name != "vllm")
    owners = [*map(pkgutil.resolve_name, set(paths.split())), logging.makeLogRecord({})]
    return {name for owner in owners for name in dir(owner)}


def resolve(module, name):
    try:
        return pkgutil.resolve_name(f"{module}:{name}")
    except AttributeError:
        return pkgutil.resolve_name(f"{module}.{name}:")


def test_nothing_has_moved():
    moved, known = [], our_own_names() | names_of_libraries() | IN_ONE_RELEASE
    users = {name: tree for name, tree in trees().items() if any(vllm_imports(tree))}
    wanted = {pair for tree in users.values() for pair in vllm_imports(tree)}
    wanted |= {tuple(name.rsplit(".", 1)) for name in HOISTS if ".nemotron_h." not in name}
    nemotron = (
        ModelRegistry.models["NemotronHForCausalLM"].load_model_cls().__module__
    )  # it differs by release
    assert any(name.startswith(f"{nemotron}.") for name in HOISTS)
    wanted |= {tuple(name.rsplit(".", 1)) for name in HOISTS if name.startswith(f"{nemotron}.")}
    homes = set(HANDED_OVER)
    for module, name in sorted(wanted):
        try:
            found = resolve(module, name)
        except (AttributeError, ImportError):
            moved.append(f"{module} has no {name}")
            continue
        bases = getattr(found, "__mro__", [found])
        homes.update(
            home.__name__
            for base in bases
            if (home := inspect.getmodule(base)) and home.__name__.startswith("vllm.")
        )
        if f"{module}.{name}" in HOISTS:
            code = "".join(inspect.getsource(inspect.getmodule(base)) for base in bases[:-1])
            moved += [
                f"{name} has no {norm}" for norm in HOISTS[f"{module}.{name}"].norms if norm not in code
            ]
    for path, names in USED_IN.items():
        moved += [f"{path} no longer uses {name}" for name in set(names.split()) - words_in(path)]
        known.update(names.split())
    for path, parameters in SIGNATURES.items():
        if (found := ", ".join(inspect.signature(pkgutil.resolve_name(path)).parameters)) != parameters:
            moved.append(f"{path} takes ({found}), not ({parameters})")
    moved += [
        f"{path} has no {name}"
        for path, name, _ in REPLACEMENTS
        if not hasattr(pkgutil.resolve_name(path), name)
    ]
    known.update(*map(words_in, homes))
    for name, tree in users.items():
        unknown = {word for word in set(attributes_read(tree)) - known if not word.startswith("w4a8")}
        moved += [f"vLLM has no {word}, which {name} reads" for word in sorted(unknown)]
    assert not moved, "\n".join(moved)


def test_only_compat_uses_private_names_or_knows_releases():
    used = defaultdict(set)
    for name, tree in trees().items():
        if name.startswith("vllm_w4a8.compat") or not any(vllm_imports(tree)):
            continue
        words = {word for module, leaf in vllm_imports(tree) for word in (*module.split("."), leaf)}
        words |= set(attributes_read(tree)) - {
            n.name for n in ast.walk(tree) if isinstance(n, ast.FunctionDef)
        }
        for word in words:
            if word in IN_ONE_RELEASE or (word.startswith("_") and not word.endswith("__")):
                used[word].add(name)
    python_or_ours = {"_replace", "_foresee_format", "_foresee_inputs"}
    assert not {word: names for word, names in used.items() if word not in python_or_ours}


def test_the_cutlass_op_is_called_as_vllm_calls_it():
    """Only a CUDA build registers the op, so there is no schema to read."""
    wrapper = inspect.getsource(pkgutil.resolve_name("vllm._custom_ops:cutlass_scaled_mm"))
    ours = inspect.getsource(pkgutil.resolve_name("vllm_w4a8.compat.internals:cutlass_scaled_mm_into"))
    [call] = re.findall(r"torch\.ops\._C\.\w+\(.*\)", ours)
    assert call in wrapper
