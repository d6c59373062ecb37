"""The server's side of `gate.py`: `/health`, and one outcome for all its data-parallel engines."""

import asyncio
import weakref
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from typing import Any

from vllm.v1.engine.exceptions import EngineDeadError

from ...compat.requests import stand_in

_PATIENCE = 1.0  # seconds; a core answers only between steps and calls


class Frontend:
    """Stands in for two methods of one `AsyncLLM`."""

    def __init__(self, engine: Any) -> None:
        self.engine, self.stock = weakref.proxy(engine), type(engine)  # the engine ends when it is dropped
        self.fault: str | None = None  # by the cores' last answers
        self.question: asyncio.Future[None] | None = None
        stand_in(engine, check_health=self.check_health, collective_rpc=self.collective_rpc)

    async def check_health(self) -> None:
        await self.stock.check_health(self.engine)
        await self.refresh()
        if self.fault:
            error = EngineDeadError()  # the only one that `/health` turns into 503; it stops nothing
            error.args = (self.fault,)
            raise error

    async def refresh(self) -> None:
        if self.question is None or self.question.done():
            self.question = asyncio.ensure_future(self.ask())
        await asyncio.wait([self.question], timeout=_PATIENCE)

    async def ask(self) -> None:
        try:
            faults = await self.engine.engine_core.call_utility_all_async("w4a8_health")
        except Exception as error:  # the core is ending
            faults = [repr(error)]
        self.fault = next(filter(None, faults), None)

    async def collective_rpc(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        cores = self.engine.engine_core
        try:
            async with _as_one(cores, method) if len(cores.get_engine_ranks()) > 1 else nullcontext():
                return await self.stock.collective_rpc(self.engine, method, *args, **kwargs)
        finally:
            await self.refresh()


@asynccontextmanager
async def _as_one(cores: Any, method: Any) -> AsyncIterator[None]:
    """Data-parallel engines run each other's experts, so all fail together, and refuse while any does."""
    on_all = cores.call_utility_all_async
    # Else one core could take a step before it hears of another's failure. Those that refuse take none.
    pause = method == "reload_weights" and not await cores.is_scheduler_paused_async()
    if pause := pause and not any(await on_all("w4a8_refusal")):
        await cores.pause_generation_async("keep")
    try:
        yield
    except Exception:
        await on_all("w4a8_disown")
        raise
    finally:
        await on_all("w4a8_share", next(filter(None, await on_all("w4a8_refusal")), None))
        if pause:
            await cores.resume_scheduler_async()
