"""The soak's clients: requests of mixed lengths, some streamed, some cancelled, and every answer checked."""

import asyncio
import json
import math
import random
import time
from collections import Counter
from typing import Any

import aiohttp

_CANCELLED_SHARE = 0.2
_PATIENCE = 90  # seconds for one request
_FLOOR = -9999  # vLLM's stand-in for minus infinity


class NotFinite(Exception):
    pass


def checked_logprobs(answer: dict[str, Any]) -> list[float]:
    """The log-probabilities of the new tokens in an answer, or in one event of a stream."""
    if "error" in answer:
        message = answer["error"]["message"]
        raise (NotFinite if "Out of range float" in message else RuntimeError)(message)
    values = (answer["choices"][0]["logprobs"] or {}).get("token_logprobs", [])
    if not all(isinstance(value, float) and _FLOOR < value < 1e-3 for value in values):
        raise NotFinite(str(values[:8]))
    return values


class Clients:
    def __init__(self, url: str, vocabulary: int, longest_prompt: int, longest_answer: int) -> None:
        self.url, self.vocabulary = f"{url}/v1/completions", range(vocabulary)
        self.longest = longest_prompt, longest_answer
        self.counts = Counter(completed=0, cancelled=0, failed=0, not_finite=0)
        self.errors: Counter[str] = Counter()
        self.end = math.inf  # no request starts after this time

    async def run(self, count: int, seconds: float) -> None:
        """Clients join over the first tenth of the time, so the server also meets small batches."""
        self.end = time.monotonic() + seconds
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(_PATIENCE),
            read_bufsize=2**20,  # a busy server sends many tokens in one event
        ) as session:

            async def client(number: int) -> None:
                draw = random.Random(number)
                await asyncio.sleep(seconds / 10 * (number / count) ** 0.5)
                while time.monotonic() < self.end:
                    await self._request(session, draw)

            await asyncio.gather(*map(client, range(count)))

    async def _request(self, session: aiohttp.ClientSession, draw: random.Random) -> None:
        prompt, wanted = (round(most ** draw.random()) for most in self.longest)
        body = dict(prompt=draw.choices(self.vocabulary, k=prompt), max_tokens=wanted, ignore_eos=True)
        body |= dict(temperature=draw.choice([0, 1]), stream=draw.random() < 0.5)
        body |= dict(logprobs=1, return_tokens_as_token_ids=True)
        # From before the request is read until well into its answer.
        wait = 10 ** draw.uniform(-3, 0.5) if draw.random() < _CANCELLED_SHARE else None
        try:
            async with asyncio.timeout(wait) as limit:
                received = await self._tokens(session, body)
            if received != wanted:
                raise RuntimeError(f"{received} tokens came, not {wanted}")
            self.counts.update(completed=1, prompt_tokens=prompt, new_tokens=received)
        except Exception as error:
            if limit.expired():
                self.counts["cancelled"] += 1
                return
            self.counts["not_finite" if isinstance(error, NotFinite) else "failed"] += 1
            self.errors[repr(error)[:200]] += 1
            await asyncio.sleep(0.1)

    async def _tokens(self, session: aiohttp.ClientSession, body: dict[str, Any]) -> int:
        async with session.post(self.url, json=body) as response:
            if response.status != 200 or not body["stream"]:
                return len(checked_logprobs(await response.json()))
            count = 0
            async for line in response.content:
                if line.startswith(b"data: {"):
                    count += len(checked_logprobs(json.loads(line.removeprefix(b"data: "))))
            return count
