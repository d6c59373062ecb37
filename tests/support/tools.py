"""Quantizes a checkpoint with a format's own tool, in that tool's environment: `tools.py CASE SOURCE OUT`.

OUT also gets `expected.pt`: a prompt, and the tool's own log-probabilities for it with float activations.
"""

import copy
import shutil
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

SAMPLES = torch.randint(3, 512, (16, 1, 128), generator=torch.Generator().manual_seed(0))
PROMPT = SAMPLES[0, :, :48]


def load(source):
    return AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16).eval()


@torch.no_grad()
def logprobs(model):
    return model(PROMPT).logits[0, :-1].float().log_softmax(-1)


def llmcompressor(source, out, scheme):
    from compressed_tensors.quantization import QuantizationScheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    model = load(source)
    oneshot(model, recipe=QuantizationModifier(targets="Linear", scheme=scheme, ignore=["lm_head"]))
    for module in model.modules():
        if isinstance(found := getattr(module, "quantization_scheme", None), QuantizationScheme):
            module.quantization_scheme = found.model_copy(update={"input_activations": None})
            module.declared = found
    expected = logprobs(model)
    for module in model.modules():
        if hasattr(module, "declared"):
            module.quantization_scheme = module.declared
    model.save_pretrained(out, save_compressed=True)
    return expected


def modelopt(source, out):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    model = load(source)
    mtq.quantize(model, copy.deepcopy(mtq.W4A8_AWQ_BETA_CFG), lambda m: [m(sample) for sample in SAMPLES])
    expected = logprobs(model)  # with FP8 activations; the export smooths and rounds some weights again
    export_hf_checkpoint(model, export_dir=out)
    return expected


def modelopt_nvfp4(source, out):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    model = load(source)
    mtq.quantize(model, copy.deepcopy(mtq.NVFP4_DEFAULT_CFG), lambda m: [m(sample) for sample in SAMPLES])
    export_hf_checkpoint(model, export_dir=out)
    return logprobs(decoded_by_modelopt(source, out))


def decoded_by_modelopt(source, out):
    """Its simulated NVFP4 needs a GPU, but its decoder does not."""
    from modelopt.torch.quantization.qtensor import NVFP4QTensor
    from safetensors.torch import load_file, save_file

    floats, stored = load_file(Path(source, "model.safetensors")), load_file(Path(out, "model.safetensors"))
    for key in (key for key in floats if f"{key}_scale_2" in stored):
        scales = dict(
            scale=stored[f"{key}_scale"], double_scale=stored[f"{key}_scale_2"], block_sizes={-1: 16}
        )
        floats[key] = NVFP4QTensor(floats[key].shape, torch.bfloat16, stored[key]).dequantize(**scales)
    shutil.copytree(source, twin := f"{out}-decoded")
    save_file(floats, Path(twin, "model.safetensors"), {"format": "pt"})
    return load(twin)


def quark(source, out):
    from quark.torch import LLMTemplate, ModelQuantizer, export_safetensors
    from quark.torch.utils.llm import preprocess_for_quantization

    model = load(source)
    preprocess_for_quantization(model)
    quantizer = ModelQuantizer(LLMTemplate.get("qwen3_moe").get_config("mxfp4_weight_only"))
    model = quantizer.freeze(quantizer.quantize_model(model))
    expected = logprobs(model)
    export_safetensors(model, out)
    return expected


def gptqmodel(source, out, **config):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    model = GPTQModel.load(source, QuantizeConfig(bits=4, device="cpu", offload_to_disk=False, **config))
    model.quantize([{"input_ids": s, "attention_mask": torch.ones_like(s)} for s in SAMPLES])
    model.save(out)
    backend = BACKEND.TORCH_AWQ if config.get("quant_method") == "awq" else BACKEND.TORCH
    return logprobs(GPTQModel.load(out, device="cpu", backend=backend).model)


def autoround(source, out, form, **config):
    from auto_round import AutoRound

    tool = AutoRound(load(source), AutoTokenizer.from_pretrained(source), scheme="W4A16", iters=0, **config)
    model, _ = tool.quantize()
    expected = logprobs(model)
    tool.save_quantized(out, format=form, inplace=True)
    return expected


# The environment's name, its function, and that function's arguments.
CASES = {
    "llmcompressor-w4a16-asym": ("llmcompressor", llmcompressor, dict(scheme="W4A16_ASYM")),
    "llmcompressor-w4a8": ("llmcompressor", llmcompressor, dict(scheme="W4A8")),
    "llmcompressor-mxfp4": ("llmcompressor", llmcompressor, dict(scheme="MXFP4A16")),
    "llmcompressor-nvfp4": ("llmcompressor", llmcompressor, dict(scheme="NVFP4A16")),
    "modelopt-nvfp4": ("nvidia-modelopt", modelopt_nvfp4, {}),
    "quark-mxfp4": ("amd-quark", quark, {}),
    "modelopt-w4a8-awq": ("nvidia-modelopt", modelopt, {}),
    "gptqmodel-act-order": ("gptqmodel", gptqmodel, dict(group_size=32, sym=False, desc_act=True)),
    "gptqmodel-v2": ("gptqmodel", gptqmodel, dict(group_size=64, sym=False, format="gptq_v2")),
    "autoround": ("auto-round", autoround, dict(form="auto_round", disable_opt_rtn=True)),
    "autoround-gptq": ("auto-round", autoround, dict(form="auto_gptq", disable_opt_rtn=True)),
    "autoround-awq": ("auto-round", autoround, dict(form="auto_awq", disable_opt_rtn=True, sym=False)),
}

if __name__ == "__main__":
    case, source, out = sys.argv[1:]
    _, function, arguments = CASES[case]
    expected = function(source, out, **arguments)
    torch.save({"prompt": PROMPT[0].tolist(), "logprobs": expected}, Path(out, "expected.pt"))
