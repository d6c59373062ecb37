"""Tiny models for the quantizer, and what their quantized checkpoints compute."""

import re
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models
from transformers import AutoTokenizer

from eval.decompress import decompress
from tests.support.models import load_reference, random_tokens, words, write_model, write_tokenizer
from vllm_w4a8.quantize import Settings, quantize
from vllm_w4a8.quantize.calibration import read_windows

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SIZES = dict(samples=10, length=96)
TEMPLATE = "{% for m in messages %}{{ 'w10' if m.role == 'user' else 'w11' }} {{ m.content }} {% endfor %}"

# Configs beyond those in `models.ARCHITECTURES`.
_FIELDS = {
    "deepseek_v3": dict(
        n_routed_experts=8,
        num_experts_per_tok=2,
        n_group=2,
        topk_group=1,
        moe_intermediate_size=128,
        first_k_dense_replace=1,
        num_key_value_heads=4,
        q_lora_rank=64,
        kv_lora_rank=64,
    ),
    "qwen3_5_moe_text": dict(
        num_experts=8,
        num_experts_per_tok=2,
        moe_intermediate_size=128,
        shared_expert_intermediate_size=128,
        head_dim=64,
        layer_types=["linear_attention", "full_attention"],
        linear_num_key_heads=2,
        linear_num_value_heads=2,
        linear_key_head_dim=32,
        linear_value_head_dim=32,
    ),
}


def text_tokens(length, seed=0) -> list[int]:
    """Few distinct words, so that layers' inputs are correlated, as they are on real text."""
    return [3 + token % 24 for token in random_tokens(length, seed)]


def write_source(directory, architecture, **overrides) -> Path:
    """A model with a tokenizer, and `text.txt` beside it."""
    model = write_model(Path(directory, "model"), architecture, **(_FIELDS.get(architecture, {}) | overrides))
    write_tokenizer(model, TEMPLATE)
    text = words(text_tokens(1000))
    if architecture == "qwen3_5_moe_text":  # transformers insists on byte-pair encoding for it
        letters = {chr(ord("a") + token - 3): token for token in range(3, 27)}
        Tokenizer(models.BPE(letters, [])).save(str(model / "tokenizer.json"))
        text = "".join(chr(ord("a") + token - 3) for token in text_tokens(1000))
    Path(directory, "text.txt").write_text(text)
    return model


def run(model, out, overwrite=False, **settings):
    text = Path(model).parent / "text.txt"
    return quantize(model, out, text, Settings(**(SIZES | settings)), overwrite=overwrite, progress=False)


def windows_for(model):
    """Those that `run` calibrates on."""
    return read_windows(str(Path(model).parent / "text.txt"), AutoTokenizer.from_pretrained(model), **SIZES)


def tensors_of(directory):
    return {key: t for path in Path(directory).glob("*.safetensors") for key, t in load_file(path).items()}


def contents(directory):
    files = (path for path in Path(directory).rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}


def put(directory, files):
    for name, content in files.items():
        Path(directory, name).parent.mkdir(parents=True, exist_ok=True)
        Path(directory, name).write_bytes(content)


def with_outliers(source):
    """The same function, with two outsized channels in the output of each decoder layer's norms."""
    tensors = tensors_of(source)
    for key, tensor in tensors.items():
        if "layernorm" in key:
            tensor[:2] *= 64
        elif re.search(r"mlp\.gate\.|(gate|up|[qkv])_proj", key):
            tensor[:, :2] /= 64
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    return source


def float_model(checkpoint):
    """A transformers model with the checkpoint's weights, as compressed-tensors expands them."""
    folder = decompress(Path(checkpoint), Path(f"{checkpoint}-float"))
    model, tensors = load_reference(folder), tensors_of(folder)
    if model.config.model_type in ("granitemoe", "gemma4_text"):  # transformers reads only stacked experts
        for name, module in model.named_modules():
            for e in range(module.num_experts if name.endswith(".experts") else 0):
                gate, up, down = (
                    tensors[f"{name}.{e}.{part}_proj.weight"] for part in ("gate", "up", "down")
                )
                module.gate_up_proj.data[e], module.down_proj.data[e] = torch.cat((gate, up)), down
    return model
