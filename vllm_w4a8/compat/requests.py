"""How vLLM's engine core fails a request and lives on, and how its front ends learn of that."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from vllm.outputs import RequestError
from vllm.v1 import engine as messages
from vllm.v1.engine.core import EngineCoreProc
from vllm.v1.request import RequestStatus

from ..errors import NAME

_CODE = f"{NAME}_weights_incomplete"


def _error(message: str) -> RequestError:
    return RequestError(code=_CODE, message=message, retryable=True)


def fail_requests(core: Any, message: str) -> dict[int, messages.EngineCoreOutputs]:
    """End all that the scheduler holds. Returns a step's outputs, by client."""
    by_client = defaultdict(list)
    for request in core.scheduler.finish_requests(None, RequestStatus.FINISHED_ERROR):
        by_client[request.client_index].append(
            messages.EngineCoreOutput(
                request.request_id, [], finish_reason=messages.FinishReason.ERROR, error=_error(message)
            )
        )
    return {
        client: messages.EngineCoreOutputs(outputs=outputs, finished_requests={o.request_id for o in outputs})
        for client, outputs in by_client.items()
    }


def turn_away(core: Any, request: Any, message: str) -> bool:
    """Fail a request before it wakes other data-parallel ranks. False if only the scheduler can end it."""
    holds_blocks = request.kv_transfer_params or core.scheduler.has_request(request.request_id)
    if holds_blocks or not isinstance(core, EngineCoreProc):
        return False
    core._send_finish_outputs_to_client(
        [request.request_id], request.client_index, messages.FinishReason.ERROR, _error(message)
    )
    return True


def raise_failures(engine: Any) -> None:
    """Make an `LLMEngine` raise for such requests. It would return them as finished, with no text."""
    processor, owner = engine.output_processor, weakref.proxy(engine)  # `del llm` must still end the engine
    stock = processor.process_outputs

    def process_outputs(outputs: list[messages.EngineCoreOutput], *args: Any, **kwargs: Any) -> Any:
        for output in outputs:
            if output.error and output.error.code == _CODE and output.request_id in processor.request_states:
                owner.abort_request(list(processor.external_req_ids))
                raise output.error.to_exception()
        return stock(outputs, *args, **kwargs)

    processor.process_outputs = process_outputs


def stand_in(owner: Any, **methods: Callable[..., Any]) -> None:
    """Replace methods of one object. vLLM looks each of them up when it calls it."""
    vars(owner).update(methods)
