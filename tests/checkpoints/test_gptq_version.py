"""An asymmetric GPTQ checkpoint's values show whether it has the version that it declares."""

from dataclasses import replace

import pytest
import torch

from tests.support import formats
from tests.support.formats import FORMATS
from tests.support.models import write_model
from tests.support.plugin import load_model, model_of, w4a8_engine
from vllm_w4a8.checkpoints.formats import format_of
from vllm_w4a8.checkpoints.gptq_version import VersionCheck

WRONG = {"gptq": "gptq_v2", "gptqmodel": "gptq_v2", "gptq-v2": "gptq"}


def judge(name, weights, bits=4, size=64, **label):
    form, check = FORMATS[name], VersionCheck()
    scheme = format_of(form.config | dict(bits=bits, group_size=size) | label).scheme("proj")
    for number, weight in enumerate(weights):
        rounded = formats.round_weight("proj", weight, size if size > 0 else 2**20, False, bits=bits)
        for leaf, tensor in form.tensors(rounded).items():
            check.see(scheme, str(number), leaf, tensor)
    check.conclude()


def noise(count, *shape):
    return torch.randn(count, *shape, generator=formats.seeded("noise"))


@pytest.mark.parametrize("name", WRONG)
@pytest.mark.parametrize(("bits", "size"), [(4, 64), (4, -1), (3, 64), (2, 64)])
@pytest.mark.parametrize("shape", [(1, 64, 1024), (6, 8, 64)], ids=["one", "small"])
def test_only_a_wrong_label_is_refused(name, bits, size, shape):
    judge(name, noise(*shape), bits, size)
    judge(name, noise(*shape), bits, size, checkpoint_format=WRONG[name], trust_checkpoint_format=True)
    with pytest.raises(ValueError, match=f'labelled {WRONG[name]}: .* Set "checkpoint_format"(?!.*Download)'):
        judge(name, noise(*shape), bits, size, checkpoint_format=WRONG[name])


def test_a_few_matrices_that_lean_do_not_decide():
    """As a router or an embedding can. These lean by a step, just as a wrong label would make them."""
    weights = noise(7, 32, 256)
    weights[:2] -= 0.32
    judge("gptq", weights)
    with pytest.raises(ValueError, match="labelled gptq:"):
        judge("gptq", weights[:2])


@pytest.mark.cpu_mode
def test_a_per_channel_checkpoint_is_judged_at_start_up_and_at_a_reload(tmp_path):
    source = write_model(tmp_path / "float", "qwen3", num_hidden_layers=1)
    config = FORMATS["gptq"].config | dict(group_size=-1)
    form = replace(FORMATS["gptq"], config=config, rounding=dict(size=2**20, symmetric=False))
    right, _ = form.write(source, tmp_path / "right")
    wrong, _ = replace(form, tensors=formats.gptq_v2).write(source, tmp_path / "wrong")
    with pytest.raises(ValueError, match="gptq_v2's zero points, labelled gptq"):
        load_model(wrong)
    with w4a8_engine(right) as llm:
        before = {name: tensor.clone() for name, tensor in model_of(llm).state_dict().items()}
        with pytest.raises(ValueError, match="gptq_v2's zero points, labelled gptq"):
            llm.collective_rpc("reload_weights", kwargs={"weights_path": str(wrong)})
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(right)})
        torch.testing.assert_close(model_of(llm).state_dict(), before, rtol=0, atol=0)
