"""An FP8 KV cache, with the scales that a checkpoint has for it."""

from dataclasses import dataclass, replace

import pytest
import torch

from tests.conftest import ON_GPU
from tests.support.compressed import FP8_STATIC, edit_checkpoint, read_tensors
from tests.support.engine import decoded_logprobs
from tests.support.float_formats import EXPERTS, FP4_FORMATS, FP8_FORMATS, QUARK
from tests.support.formats import FORMATS, Format
from tests.support.models import load_reference, random_tokens, reference_logprobs, write_model
from tests.support.plugin import distance, model_of, w4a8_engine
from tests.support.reloading import reload_folder

PROMPT, NEW_TOKENS, LAYERS = random_tokens(31), 17, range(2)
GAIN = 1024  # of the values, which then pass FP8's largest unless the cache has its scale
FP8 = dict(kv_cache_dtype="fp8")
ENGINE = dict(dtype="bfloat16", attention_config={"backend": "TRITON_ATTN"}) if ON_GPU else {}
IN_GRAPHS = dict(compilation_config={"cudagraph_capture_sizes": [3, 12]}) if ON_GPU else {}


@dataclass
class Cached:
    weights: Format
    fields: dict  # of the quantization config
    tensor: str  # the name of a scale within attention, for "k" or "v"
    arguments: dict  # of the engine. Only some formats choose the cache's type
    heads: tuple[float, ...] = (1,)  # each one's scale over the layer's

    def scales(self, layer, factor=1):
        """Of the keys, and of the values."""
        heads = factor * (1 + layer / 2) * torch.tensor(self.heads)
        return torch.stack([heads / 32, heads * GAIN / 64])

    def write(self, folder, factor=1):
        """The checkpoint, and a float32 one of the weights that it stands for."""
        floats = write_model(folder / "float", "qwen3_moe", num_experts=4)
        louder = {
            name: tensor * (GAIN if "v_proj" in name else 1 / GAIN)
            for name, tensor in read_tensors(floats).items()
            if "v_proj" in name or "o_proj" in name
        }
        weights = replace(self.weights, config=self.weights.config | self.fields)
        model, twin = weights.write(edit_checkpoint(floats, floats, louder), folder)
        added = {
            f"model.layers.{layer}.self_attn.{self.tensor.format(kind)}": scale.clone()
            for layer in LAYERS
            for kind, scale in zip("kv", self.scales(layer, factor), strict=True)
        }
        return edit_checkpoint(model, model, {}, added), twin


_QUARK_OUTPUT = QUARK["global_quant_config"] | dict(
    output_tensors=dict(dtype="fp8_e4m3", qscheme="per_tensor", is_dynamic=False)
)
_QUARK = dict(
    layer_quant_config=dict.fromkeys(["*k_proj", "*v_proj"], _QUARK_OUTPUT),
    layer_type_quant_config={},
    export=QUARK["export"] | dict(kv_cache_group=["*k_proj", "*v_proj"]),
)
CACHES = {
    "compressed-tensors": Cached(FORMATS["compressed"], dict(kv_cache_scheme=FP8_STATIC), "{}_scale", {}),
    "by-head": Cached(
        FORMATS["compressed"],
        dict(kv_cache_scheme=FP8_STATIC | dict(strategy="attn_head")),
        "{}_scale",
        {},
        heads=(1, 20),
    ),
    "modelopt": Cached(
        FP4_FORMATS["modelopt-nvfp4"], dict(kv_cache_quant_algo="FP8"), "{0}_proj.{0}_scale", {}
    ),
    "rounded-attention": Cached(
        FP4_FORMATS["modelopt-nvfp4"].of(EXPERTS),
        dict(kv_cache_quant_algo="FP8"),
        "{0}_proj.{0}_scale",
        dict(options={"attention_bits": 8}),
    ),
    "quark": Cached(FP4_FORMATS["quark"], _QUARK, "{}_proj.output_scale", FP8),
    "fp8": Cached(FP8_FORMATS["block"], {}, "{}_scale", FP8),
    "w4afp8": Cached(FORMATS["w4afp8"], {}, "{0}_proj.{0}_scale", FP8),
}


def served_scales(llm, layer):
    attention = model_of(llm).model.layers[layer].self_attn.attn
    assert attention.kv_cache.element_size() == 1
    return torch.stack([attention._k_scale.flatten(), attention._v_scale.flatten()]).cpu()


def error(llm, twin):
    """From float32, in the prompt or in decoding."""
    (logprobs,) = decoded_logprobs(llm, [PROMPT], NEW_TOKENS)
    expected = reference_logprobs(load_reference(twin), PROMPT + logprobs[-NEW_TOKENS:].argmax(-1).tolist())
    gaps = list(map(distance, logprobs.split(len(PROMPT)), expected.split(len(PROMPT))))
    print(f"from float32: {gaps[0]:.3f} in the prompt, {gaps[1]:.3f} decoding")
    return max(gaps)


@pytest.mark.parametrize(
    "name",  # on a GPU, only FlashAttention takes a scale for each head
    [pytest.param(name, marks=[pytest.mark.cpu_mode] * (name == "by-head")) for name in CACHES],
)
def test_the_stored_scales_are_served(tmp_path, name):
    cache = CACHES[name]
    model, twin = cache.write(tmp_path)
    with w4a8_engine(model, **ENGINE, **cache.arguments) as llm:
        assert all(served_scales(llm, layer).equal(cache.scales(layer)) for layer in LAYERS)
        assert error(llm, twin) < 0.08


@pytest.mark.parametrize("name", ["compressed-tensors", "modelopt"])
def test_a_reload_brings_its_own_scales(tmp_path, name):
    cache = CACHES[name]
    too_small, _ = cache.write(tmp_path / "first", factor=1 / 16)
    model, twin = cache.write(tmp_path / "second")
    with w4a8_engine(too_small, **ENGINE, **IN_GRAPHS) as llm:
        assert error(llm, twin) > 0.2
        reload_folder(llm, model)
        assert all(served_scales(llm, layer).equal(cache.scales(layer)) for layer in LAYERS)
        assert error(llm, twin) < 0.08


def test_a_float_checkpoint_has_scales_of_one(tmp_path):
    model = write_model(tmp_path, "qwen3_moe")
    with w4a8_engine(model, **ENGINE, **FP8) as llm:
        assert all(served_scales(llm, layer).eq(1).all() for layer in LAYERS)
        assert error(llm, model) < 0.12  # its weights are rounded too
