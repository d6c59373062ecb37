"""After a failed reload an engine gives the old model, or errors until its weights are whole."""

import re

import pytest
import torch
from vllm import SamplingParams
from vllm.compilation.counter import compilation_counter
from vllm.exceptions import RetryableRequestError

from tests.support.compressed import (
    edit_checkpoint,
    read_tensors,
)
from tests.support.engine import generate
from tests.support.models import random_tokens
from tests.support.plugin import model_of, w4a8_engine
from tests.support.reloading import (
    EXPERT,
    IN_GRAPHS,
    K_PROJ,
    LAYER,
    PROMPTS,
    answers,
    parameters,
    reload_folder,
    sleep,
    without,
)
from tests.support.transfer import TRANSFER, update_weights
from vllm_w4a8.report import report


@pytest.fixture(scope="module")
def started(floats):
    """One engine for all tests, and what it answers with each checkpoint."""
    with w4a8_engine(floats[1], **TRANSFER) as llm:
        new = answers(llm)
    with w4a8_engine(floats[0], enable_prefix_caching=True, block_size=16, **TRANSFER) as llm:
        yield llm, answers(llm), new


@pytest.fixture
def served(started, floats):
    reload_folder(started[0], floats[0])
    return started


def send(llm, tensors, **more):
    llm.collective_rpc("reload_weights", kwargs={"weights_iterator": iter(tensors.items()), **more})


def only(tensors, *parts):
    return {name: tensor for name, tensor in tensors.items() if any(part in name for part in parts)}


def health(llm):
    return llm.llm_engine.engine_core.engine_core.w4a8_health()


def assert_refuses(llm, because):
    with pytest.raises(RetryableRequestError, match=because):
        generate(llm, PROMPTS)
    assert re.search(because, health(llm)) and not llm.llm_engine.has_unfinished_requests()


def assert_answers(llm, expected):
    assert torch.equal(answers(llm), expected) and health(llm) is None


@pytest.mark.cpu_mode
def test_a_folder_that_lacks_a_tensor_leaves_the_old_model(served, floats, damaged, tmp_path):
    llm, old, _ = served
    for name in "model.norm.weight", "lm_head.weight", f"{EXPERT}.weight", f"{K_PROJ}.bias":
        with pytest.raises(ValueError, match="Download or export"):
            reload_folder(llm, edit_checkpoint(floats[1], tmp_path / name, {name: None}))
    with pytest.raises(ValueError, match=f"lacks {LAYER}"):
        reload_folder(llm, damaged["half"])
    assert_answers(llm, old)


@pytest.mark.cpu_mode
def test_only_replacing_all_that_was_written_ends_a_refusal(served, floats, damaged):
    llm, old, new = served
    with pytest.raises(ValueError, match="NaN"):
        reload_folder(llm, damaged["nan"])
    assert_refuses(llm, "a reload failed")
    tensors = read_tensors(floats[1])
    send(llm, only(tensors, LAYER))
    assert_refuses(llm, "lm_head.weight")
    send(llm, {name: tensor for name, tensor in tensors.items() if LAYER not in name})
    assert_answers(llm, new)
    with pytest.raises(ValueError, match="NaN"):
        reload_folder(llm, damaged["nan"])
    llm.collective_rpc("reload_weights")  # from the last folder that loaded
    assert_answers(llm, old)


@pytest.mark.cpu_mode
def test_a_trainer_repairs_just_the_layers_that_it_sends(served, floats):
    llm, old, _ = served
    good, new = (only(read_tensors(checkpoint), f"{LAYER}.self_attn") for checkpoint in floats)
    with pytest.raises(ValueError, match=re.escape("is [3, 3]")):
        send(llm, {"model.norm.weight": torch.ones(3, 3)} | new)
    assert_answers(llm, old)  # nothing was written
    with pytest.raises(ValueError, match=re.escape("is [3, 3]")):
        send(llm, new | {"model.norm.weight": torch.ones(3, 3)})
    send(llm, only(good, "_proj"))
    assert_refuses(llm, "k_norm")
    send(llm, only(good, "_norm"))
    assert_answers(llm, old)


@pytest.mark.cpu_mode
def test_an_update_that_breaks_off_or_never_ends_is_not_served(served, floats, damaged, tmp_path):
    llm, old, new = served
    llm.start_weight_update()
    llm.update_weights({"update_info": {"directory": str(damaged["half"])}})
    assert_refuses(llm, "is not finished")
    update_weights(llm, floats[0])
    assert_answers(llm, old)
    llm.start_weight_update()
    llm.update_weights({"update_info": {"directory": str(damaged["half"])}})
    with pytest.raises(FileNotFoundError):
        llm.update_weights({"update_info": {"directory": str(tmp_path)}})
    assert_refuses(llm, "a reload failed")
    update_weights(llm, floats[1])
    assert_answers(llm, new)


@pytest.mark.cpu_mode
def test_discarded_weights_must_all_come_again(served, floats, damaged):
    llm, _, new = served
    llm.collective_rpc("reset_weights")  # as sleep at level 2 does, which needs a GPU
    assert_refuses(llm, "were discarded")
    update_weights(llm, damaged["half"])
    assert_refuses(llm, LAYER)
    update_weights(llm, floats[1])
    assert_answers(llm, new)


def start_a_request(llm):
    params = SamplingParams(max_tokens=6, temperature=0, ignore_eos=True, detokenize=False)
    llm.llm_engine.add_request("running", {"prompt_token_ids": PROMPTS[1]}, params)
    while not (outputs := llm.llm_engine.step()):
        pass
    return list(outputs[0].outputs[0].token_ids)


def finish_the_request(llm):
    while not ((outputs := llm.llm_engine.step()) and outputs[0].finished):
        pass
    return list(outputs[0].outputs[0].token_ids)


@pytest.mark.cpu_mode
def test_a_running_request_fails_or_goes_on_as_the_new_model_would(served, floats, damaged):
    llm = served[0]
    start_a_request(llm)
    with pytest.raises(ValueError, match="NaN"):
        reload_folder(llm, damaged["nan"])
    with pytest.raises(RetryableRequestError):
        llm.llm_engine.step()
    reload_folder(llm, floats[0])
    given = start_a_request(llm)
    reload_folder(llm, floats[1])
    whole = finish_the_request(llm)
    assert llm.reset_prefix_cache()
    assert whole == given + generate(llm, [PROMPTS[1] + given], 6 - len(given))[0]


@pytest.mark.cpu_mode
def test_a_paused_engine_is_healthy_during_an_update_and_keeps_its_requests(served, floats):
    llm = served[0]
    (expected,) = generate(llm, PROMPTS[1:], 6)
    start_a_request(llm)
    llm.sleep(level=0, mode="keep")
    llm.start_weight_update()
    llm.update_weights({"update_info": {"directory": str(floats[0])}})
    assert health(llm) is None and not any(output.finished for output in llm.llm_engine.step())
    llm.finish_weight_update()
    llm.wake_up(tags=["scheduling"])
    assert finish_the_request(llm) == expected


@pytest.mark.cpu_mode
def test_the_prefix_cache_does_not_outlive_its_weights(served, floats):
    llm, prompt = served[0], {"prompt_token_ids": random_tokens(40)}

    def cached():
        params = SamplingParams(max_tokens=1, detokenize=False)
        return llm.generate(prompt, params, use_tqdm=False)[0].num_cached_tokens

    assert (cached(), cached()) == (0, 32)
    reload_folder(llm, floats[1])
    assert cached() == 0


@pytest.mark.cpu_mode
def test_tensors_in_the_kernels_format_cannot_leave_a_mix(served, floats):
    llm, old, _ = served
    good, norm = parameters(model_of(llm)), "model.norm.weight"
    reload_folder(llm, floats[1])
    faults = {
        re.escape(f"{norm} is torch.float32 [1]"): good | {norm: torch.ones(1)},
        "NaN": good | {norm: good[norm] * torch.nan},
        "Send all parts": without(good, "channel_scales"),
    }
    for message, tensors in faults.items():
        with pytest.raises(ValueError, match=message):
            send(llm, tensors, is_checkpoint_format=False)
        assert_refuses(llm, "a reload failed")
        send(llm, good, is_checkpoint_format=False)
        assert_answers(llm, old)
    with pytest.raises(ValueError, match="only with is_checkpoint_format=True"):
        llm.collective_rpc("reload_weights", kwargs={"is_checkpoint_format": False})
    assert_answers(llm, old)


@pytest.mark.cpu_mode
def test_a_trainer_that_reaches_past_the_engine_is_seen(served, floats):
    llm = served[0]
    with pytest.raises(ValueError, match="after it was packed"):
        model_of(llm).load_weights(read_tensors(floats[1]).items())
    assert_refuses(llm, "a reload failed")


@pytest.mark.gpu
def test_a_failed_and_then_a_good_reload_under_cuda_graphs(floats, damaged):
    with w4a8_engine(floats[0], dtype="bfloat16", enable_sleep_mode=True, **IN_GRAPHS) as llm:
        old, graphs = answers(llm), compilation_counter.clone()
        assert graphs.num_cudagraph_captured
        with pytest.raises(ValueError, match="lacks"):
            reload_folder(llm, damaged["half"])
        assert_answers(llm, old)
        with pytest.raises(ValueError, match="NaN"):
            reload_folder(llm, damaged["nan"])
        assert_refuses(llm, "a reload failed")
        reload_folder(llm, floats[1])
        assert (answers(llm) - old).abs().mean() > 0.5
        sleep(llm, level=2)
        assert health(llm) is None
        llm.wake_up()
        assert_refuses(llm, "were discarded")
        with pytest.raises(ValueError, match="NaN"):
            reload_folder(llm, damaged["nan"])
        assert_refuses(llm, "a reload failed")
        reload_folder(llm, floats[0])
        assert_answers(llm, old)
        calls = report(model_of(llm)).moe_calls
        generate(llm, PROMPTS[:1])
        assert report(model_of(llm)).moe_calls == calls and compilation_counter == graphs  # graphs replayed
