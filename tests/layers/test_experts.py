"""Expert layers of any shape, activation and shard, against float arithmetic with vLLM's own activations."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers import activation as stock
from vllm.model_executor.layers.fused_moe import FusedMoEFactory, RoutedExperts
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation, get_input_quant_key
from vllm.model_executor.layers.linear import ReplicatedLinear, RowParallelLinear

from tests.support.formats import FORMATS, seeded
from tests.support.kernels import round_trip
from tests.support.models import write_model
from tests.support.plugin import layer_context
from vllm_w4a8.config import W4A8Config
from vllm_w4a8.kernels import reference
from vllm_w4a8.kernels.moe import TopK

pytestmark = pytest.mark.cpu_mode

EXPERTS, HIDDEN, TOKENS = 3, 96, 7


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("float"), "qwen3_moe")


@pytest.fixture(autouse=True)
def activations(model, request):
    """The option's value, with all set up that vLLM's layers need."""
    chosen = getattr(request, "param", "int8")
    with layer_context(model, {"activations": chosen}):
        yield chosen


def random(name, *shape):
    return torch.randn(shape, generator=seeded(name))


def error(actual, expected):
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()


def gain_error(actual, expected):
    """FP8 moves this by under 4%, so it shows a wrong scale that `error` would let pass."""
    return abs((actual * expected).sum() / expected.square().sum() - 1).item()


def swiglu(x):
    return stock.SiluAndMul.forward_native(x)


class Experts:
    """The same layer as a checkpoint's tensors and as floats. Its groups' scales differ up to threefold."""

    def __init__(self, form, width, gain=1.0, **arguments):
        self.form, self.width, self.arguments = FORMATS[form], width, arguments
        self.activation = MoEActivation(arguments.pop("activation", "silu"))
        self.inputs = ("gate_proj", "up_proj") if self.activation.is_gated else ("up_proj",)
        self.tensors, self.floats, self.biases = {}, {}, {}
        for name in (f"{e}.{leaf}" for e in range(EXPERTS) for leaf in (*self.inputs, "down_proj")):
            rows, columns = (HIDDEN, width) if "down" in name else (width, HIDDEN)
            sizes = (0.5 + torch.arange(columns) // 64 % 3 / 2) * gain / columns**0.5
            rounded = self.form.round(name, random(name, rows, columns) * sizes)
            self.tensors |= self.form.store(name, rounded)
            self.floats[name] = rounded.floats()
            if arguments.get("has_bias"):
                self.tensors[f"{name}.bias"] = self.biases[name] = random(f"{name}.bias", rows)
        self.x = random("x", TOKENS, HIDDEN)
        self.weights, self.ids = random("logits", TOKENS, EXPERTS).softmax(-1).topk(2)

    def expected(self, activate=swiglu):
        def linear(x, name):
            return F.linear(x, self.floats[name], self.biases.get(name))

        out, on_input = torch.zeros_like(self.x), self.arguments.get("apply_router_weight_on_input")
        for expert in range(EXPERTS):
            weight = (self.weights * (self.ids == expert)).sum(-1, keepdim=True)
            x = self.x * weight if on_input else self.x
            hidden = activate(torch.cat([linear(x, f"{expert}.{leaf}") for leaf in self.inputs], -1))
            out += linear(hidden, f"{expert}.down_proj") * (weight > 0 if on_input else weight)
        return out

    def layer(self, rank=0, ranks=1):
        """One rank's layer, as a process of its own would build it."""
        config = W4A8Config(self.form.config)
        arguments = dict(quant_config=config, prefix="mlp.experts") | self.arguments
        get_current_vllm_config().compilation_config.static_forward_context.clear()
        whole = FusedMoEFactory(EXPERTS, 2, HIDDEN, self.width, **arguments).routed_experts
        parallel = replace(whole.moe_config.moe_parallel_config, tp_size=ranks, tp_rank=rank)
        moe = replace(
            whole.moe_config, moe_parallel_config=parallel, intermediate_size_per_partition_unpadded=None
        )
        moe.activation = self.activation  # on a CPU, vLLM would refuse one without a gate
        return RoutedExperts(
            *("mlp.experts", torch.float32, moe, config, whole.expert_map_manager),
            *(self.inputs[0], "down_proj", "up_proj" if self.activation.is_gated else None),
            apply_router_weight_on_input=whole.apply_router_weight_on_input,
        )

    def summed_over_ranks(self, ranks=1):
        total = torch.zeros_like(self.x)
        for rank in range(ranks):
            layer = self.layer(rank, ranks)
            list(layer.load_weights(self.tensors.items()))
            layer.quant_method.process_weights_after_loading(layer)
            out = torch.empty_like(self.x)
            layer.quant_method.run(layer, self.x, TopK(self.ids, self.weights), out, None, None)
            total, self.described = total + out, layer.quant_method.describe()
        return total


def gated(function):
    return lambda x: function(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1]


def native(module, *arguments):
    return lambda x: module(*arguments).forward_native(x)


def gelu_tanh(x):
    return F.gelu(x, approximate="tanh")


def relu2(x):
    return x.relu().square()


ACTIVATIONS = [
    ("silu", {}, swiglu),
    ("silu", dict(swiglu_limit=10.0), native(stock.SiluAndMulWithClamp, 10.0)),
    ("gelu", {}, gated(F.gelu)),
    ("gelu_tanh", {}, gated(gelu_tanh)),
    ("relu2", {}, gated(relu2)),
    ("swigluoai", {}, native(stock.SwigluOAIAndMul)),
    ("situ", dict(activation_situ_beta=4.0), native(stock.SituAndMul, 4.0)),
    (
        "situ",
        dict(activation_situ_beta=4.0, activation_situ_linear_beta=9.0),
        native(stock.SituAndMul, 4.0, 9.0),
    ),
    (
        "swigluoai_uninterleave",
        dict(swiglu_limit=7.0, swiglu_alpha=1.702, swiglu_beta=1.0),
        native(stock.SiluAndMulWithClamp, 7.0, 1.702, 1.0),
    ),
    ("swiglustep", {}, native(stock.SwigluStepAndMul)),
    ("silu_no_mul", {}, F.silu),
    ("gelu_no_mul", {}, F.gelu),
    ("gelu_tanh_no_mul", {}, gelu_tanh),
    ("relu2_no_mul", {}, relu2),
]


def test_the_table_has_every_activation():
    assert {name for name, _, _ in ACTIVATIONS} == {activation.value for activation in MoEActivation}


@pytest.mark.parametrize(("name", "parameters", "activate"), ACTIVATIONS, ids=[row[0] for row in ACTIVATIONS])
def test_each_activation_is_vllms(name, parameters, activate):
    ours = Experts("gptq", 64, activation=name, **parameters).layer().quant_method.activation
    x = torch.cat([random("small", 5, 64), 25 * random("large", 5, 64)])
    ordered = torch.cat((x[:, 0::2], x[:, 1::2]), 1) if name == "swigluoai" else x
    torch.testing.assert_close(reference.activate(ordered, ours), activate(x))


@pytest.mark.parametrize(("name", "parameters", "activate"), ACTIVATIONS, ids=[row[0] for row in ACTIVATIONS])
def test_each_activation_runs_with_biases_on_three_ranks(name, parameters, activate):
    layer = Experts("gptq", 144, gain=6.0, activation=name, has_bias=True, **parameters)
    assert error(layer.summed_over_ranks(3), layer.expected(activate)) < 0.05


@pytest.mark.parametrize("activation", ["swigluoai", "relu2_no_mul"])
def test_float_experts_with_biases_are_rounded_as_they_load(activation):
    layer = Experts("gptq", 256, activation=activation, has_bias=True)
    layer.form = replace(layer.form, config=None)
    layer.tensors = {f"{name}.bias": bias for name, bias in layer.biases.items()}
    layer.tensors |= {f"{name}.weight": weight for name, weight in layer.floats.items()}
    layer.floats = {name: round_trip(weight) for name, weight in layer.floats.items()}
    activate = next(row[2] for row in ACTIVATIONS if row[0] == activation)
    assert error(layer.summed_over_ranks(2), layer.expected(activate)) < 0.04


def test_experts_without_a_gate_take_no_room_for_one():
    layer = Experts("awq", 128, activation="relu2_no_mul").layer()
    assert layer.w13_qweight.numel() == layer.w2_qweight.numel() == EXPERTS * 128 * HIDDEN // 2


@pytest.mark.parametrize("activations", ["int8", "fp8"], indirect=True)
def test_every_format_runs_the_activations_that_were_asked_for(activations):
    for form in sorted(FORMATS.keys() - {"w4afp8"}):  # which needs headers; `test_formats.py` has it
        layer = Experts(form, 128)
        outputs = layer.summed_over_ranks(), layer.expected()
        assert error(*outputs) < {"int8": 0.04, "fp8": 0.13}[activations] and gain_error(*outputs) < 0.05
        assert f" x {activations.upper()} (" in layer.described


@pytest.mark.parametrize("activations", [None], indirect=True)
@pytest.mark.parametrize("narrow", ["gate_proj", "up_proj"])
def test_a_static_scale_four_times_its_neighbours_does_not_clip(narrow):
    layer = Experts("modelopt", 128)
    for name in layer.tensors:
        if name.endswith("input_scale") and "down" not in name:
            layer.tensors[name] = 2 * layer.x.abs().max() / 448 / (4 if narrow in name else 1)
    outputs = layer.summed_over_ranks(), layer.expected()
    assert error(*outputs) < 0.13 and gain_error(*outputs) < 0.05
    assert "FP8 (static)" in layer.described


def test_the_router_weight_may_go_on_the_input():
    layer = Experts("gptq", 64, apply_router_weight_on_input=True, has_bias=True)
    assert error(layer.summed_over_ranks(), layer.expected()) < 0.03


def test_a_pre_quant_scale_goes_into_any_activation():
    layer = Experts("modelopt-by-expert", 256, activation="gelu_tanh")
    assert error(layer.summed_over_ranks(2), layer.expected(gated(gelu_tanh))) < 0.04


@pytest.mark.parametrize(
    ("form", "width", "ranks"),
    [
        ("gptq-symmetric", 768, 4),
        ("gptq-symmetric", 768, 8),
        ("gptq-symmetric", 704, 1),
        ("auto-round", 704, 8),
        ("awq", 1856, 8),
        ("gptq-symmetric", 1408, 8),
        ("compressed", 150, 2),
        ("compressed-per-channel", 704, 4),
        ("gptq-act-order", 256, 2),
        ("compressed-act-order", 352, 4),
        ("modelopt-by-expert", 704, 4),
    ],
)
def test_ranks_add_up_wherever_they_cut_the_groups(form, width, ranks):
    layer = Experts(form, width)
    assert error(layer.summed_over_ranks(ranks), layer.expected()) < 0.04


def loaded_linear(layer, form, rounded):
    for name, tensor in form.store("down_proj", rounded).items():
        parameter = getattr(layer, name.removeprefix("down_proj."))
        parameter.weight_loader(parameter, tensor)
    layer.quant_method.process_weights_after_loading(layer)
    return layer


@pytest.mark.parametrize(
    ("name", "rows", "columns", "ranks"),
    [
        ("awq", 32, 10944, 8),
        ("compressed", 1, 2112, 1),
        ("gptq-symmetric", 2112, 256, 1),
        ("compressed", 33, 150, 2),
        ("gptq-act-order", 40, 256, 2),
        ("modelopt", 8, 704, 4),
    ],
)
def test_a_linear_layers_ranks_add_up(name, rows, columns, ranks):
    form, x, count = FORMATS[name], random("x", TOKENS, columns), columns // ranks
    rounded, total = form.round("down_proj", random("weight", rows, columns)), 0
    for rank in range(ranks):
        layer = RowParallelLinear(
            columns, rows, bias=False, quant_config=W4A8Config(form.config), prefix="down_proj"
        )
        layer.tp_rank = rank
        layer.quant_method.create_weights(
            layer, count, [rows], columns, rows, torch.float32, weight_loader=layer.weight_loader
        )
        total += loaded_linear(layer, form, rounded).quant_method.apply(
            layer, x[:, rank * count : (rank + 1) * count]
        )
    assert error(total.flatten(), (x @ rounded.floats().T).flatten()) < 0.02


def test_vllms_own_producers_cannot_skip_a_pre_quant_scale():
    form = FORMATS["modelopt"]
    layer = ReplicatedLinear(128, 8, bias=False, quant_config=W4A8Config(form.config), prefix="down_proj")
    loaded_linear(layer, form, form.round("down_proj", random("weight", 8, 128)))
    assert get_input_quant_key(layer) is None
    x = random("x", 2, 128)
    foreign = QuantizedActivation(
        *reference.quantize(x, torch.int8), x.dtype, x.shape, layer.quant_method.key
    )
    with pytest.raises(ValueError, match="quantized without its scale or order"):
        layer(foreign)
