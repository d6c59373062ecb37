"""The public helper, between vLLM's own norms and linears."""

import pytest
import torch
from vllm.lora.layers import ColumnParallelLinearWithLoRA
from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation, get_input_quant_key
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.layers.linear import ColumnParallelLinear
from vllm.model_executor.layers.quantization.utils import quant_utils

from tests.support import compressed
from tests.support.models import write_model
from tests.support.plugin import layer_context
from vllm_w4a8.config import W4A8Config
from vllm_w4a8.model_patches.norm_quant import rms_norm_input_quant

pytestmark = pytest.mark.cpu_mode

HIDDEN = 192


@pytest.fixture(scope="module", autouse=True)
def context(tmp_path_factory):
    with layer_context(write_model(tmp_path_factory.mktemp("model"), "qwen3")):
        yield


def random(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def make_norm(kind=RMSNorm, **arguments):
    norm = kind(HIDDEN, **arguments)
    norm.weight.add_(0.2 * random(HIDDEN, seed=0))
    return norm


def make_linear(inputs):
    config = compressed.quantization_config(inputs=inputs)
    linear = ColumnParallelLinear(HIDDEN, 64, bias=False, quant_config=W4A8Config(config), prefix="up_proj")
    for name, tensor in compressed.compress("up_proj", random(64, HIDDEN, seed=1), config)[0].items():
        parameter = getattr(linear, name.removeprefix("up_proj."))
        parameter.weight_loader(parameter, tensor)
    linear.quant_method.process_weights_after_loading(linear)
    return linear


def plain(norm, x, residual):
    return (norm(x), x) if residual is None else norm(x.clone(), residual.clone())


@pytest.mark.parametrize("kind", [RMSNorm, GemmaRMSNorm])
@pytest.mark.parametrize("with_residual", [False, True])
@pytest.mark.parametrize(
    ("inputs", "key"),
    [
        (compressed.INT8_PER_TOKEN, quant_utils.kInt8DynamicTokenSym),
        (compressed.INT8_STATIC, quant_utils.kInt8StaticTensorSym),
        (compressed.FP8_PER_TOKEN, quant_utils.kFp8DynamicTokenSym),
        (compressed.FP8_STATIC, quant_utils.kFp8StaticTensorSym),
    ],
)
def test_the_consumer_gets_what_it_would_have_made(kind, with_residual, inputs, key):
    norm, linear = make_norm(kind), make_linear(inputs)
    x, residual = random(2, 5, HIDDEN, seed=2), random(2, 5, HIDDEN, seed=3) if with_residual else None
    activation, total = rms_norm_input_quant(norm, x, residual, linear)
    normed, expected_total = plain(norm, x, residual)
    assert isinstance(activation, QuantizedActivation)
    assert activation.quant_key == get_input_quant_key(linear) == key
    assert activation.unquantized is None  # nothing reads it
    torch.testing.assert_close(total, expected_total)
    torch.testing.assert_close(linear(activation)[0], linear(normed)[0])


CONSUMERS = {
    "none": lambda: None,
    "no-quant-method": lambda: torch.nn.Linear(HIDDEN, 64),
    "unquantized": lambda: ColumnParallelLinear(HIDDEN, 64),
    "lora": lambda: ColumnParallelLinearWithLoRA(make_linear(compressed.INT8_PER_TOKEN)),
}


@pytest.mark.parametrize("consumer", CONSUMERS)
@pytest.mark.parametrize("with_residual", [False, True])
def test_a_consumer_that_has_not_opted_in_gets_the_plain_norm(consumer, with_residual):
    norm, x = make_norm(), random(5, HIDDEN, seed=2)
    residual = random(5, HIDDEN, seed=3) if with_residual else None
    expected = plain(norm, x, residual)
    torch.testing.assert_close(rms_norm_input_quant(norm, x, residual, CONSUMERS[consumer]()), expected)


def test_a_norm_that_the_kernel_cannot_compute_stays_plain():
    norm, x = make_norm(var_hidden_size=64), random(5, HIDDEN, seed=2)
    normed, _ = rms_norm_input_quant(norm, x, None, make_linear(compressed.INT8_PER_TOKEN))
    assert torch.equal(normed, norm(x))


def test_an_activation_for_another_consumer_is_refused():
    x = random(5, HIDDEN, seed=2)
    activation, _ = rms_norm_input_quant(make_norm(), x, None, make_linear(compressed.FP8_PER_TOKEN))
    with pytest.raises(AssertionError, match="QuantizedActivation key"):
        make_linear(compressed.INT8_PER_TOKEN)(activation)
