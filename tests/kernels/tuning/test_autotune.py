import pytest
import torch

from tests.support import kernels as k
from vllm_w4a8.kernels import backends
from vllm_w4a8.kernels.tuning import autotune, samples
from vllm_w4a8.kernels.tuning.plans import Plan


def generated(form):
    return samples.prepared(samples.random_weight(form, k.DEVICE), form)


@pytest.mark.parametrize("backend", list(backends.ON_GPU))
@pytest.mark.parametrize("options", [{"exact": True}, {"gated": True, "batch_invariant": True}], ids=str)
@pytest.mark.parametrize("group", [128, *k.FP4_TYPES])
def test_the_weight_that_is_timed_has_the_layers_format(backend, options, group):
    form = k.weight_format(2, 64, 128, backend, group=group, **options)
    assert generated(form).format == form


@pytest.mark.parametrize("gated", [True, False])
def test_the_experts_that_are_timed_write_an_output_of_the_down_weights_width(gated):
    """Activation ordering pads the gate/up weight's K beyond the hidden size."""
    layer = k.weight_format(2, 64, 160, "triton", gated=gated), k.weight_format(2, 128, 32, "triton")
    timed = autotune._calls([[generated(form) for form in layer]], tokens=1, top_k=1)[0]
    (call,) = timed.args
    assert call.out.shape == (1, 128)
    call.out.fill_(torch.nan)
    timed(Plan(16, k.TRITON_TILES[:1] * 2))
    assert call.out.isfinite().all()


@pytest.mark.gpu
def test_the_tuner_covers_every_batch_size():
    layer = (k.prepare(k.random_weight(256, 512), k.INT8, "triton").format,)
    entries = list(autotune.tune(layer))
    assert [entry.m for entry in entries] == list(autotune.TOKENS)
    assert all(entry.tiles[0] in k.TRITON_TILES for entry in entries)
