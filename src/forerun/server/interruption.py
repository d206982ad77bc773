"""Ending a request's work from outside: when its client leaves, or when it holds too much."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial

from starlette.requests import ClientDisconnect
from starlette.types import Receive

from forerun.server.failures import HttpError

_Interrupt = Callable[[], None]


class Budget:
    """An amount that requests share. When they want more, the one that holds most gets a 429.

    Refusing the latest instead would let a few large requests shut out every small one.
    """

    def __init__(self, limit: int, problem: str) -> None:
        self._limit = limit
        self._refusal = partial(HttpError, 429, problem, "server_full")
        self._held: dict[_Interrupt, int] = {}
        self._total = 0

    @asynccontextmanager
    async def share(self) -> AsyncIterator[Callable[[int], None]]:
        """Yields a function that adds to the block's share, which is given back at its end."""
        async with _interruptible(self._refusal) as interrupt:
            self._held[interrupt] = 0
            try:
                yield partial(self._add, interrupt)
            finally:
                self._total -= self._held.pop(interrupt, 0)

    def _add(self, holder: _Interrupt, amount: int) -> None:
        if holder not in self._held:  # its block has ended, or is about to
            return
        self._held[holder] += amount
        self._total += amount
        while self._total > self._limit:
            interrupt = max(self._held, key=self._held.__getitem__)
            self._total -= self._held.pop(interrupt)
            interrupt()


@asynccontextmanager
async def while_connected(receive: Receive) -> AsyncIterator[None]:
    """The block raises `ClientDisconnect` if the client leaves. The body must have been read."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        interrupt()

    async with _interruptible(ClientDisconnect) as interrupt:
        watcher = asyncio.create_task(watch())
        try:
            yield
        finally:
            watcher.cancel()


@asynccontextmanager
async def _interruptible(error: Callable[[], Exception]) -> AsyncIterator[_Interrupt]:
    """Yields a function, to be called at most once, that ends the block with `error()`."""
    timeout = asyncio.timeout(None)
    try:
        async with timeout:
            yield partial(timeout.reschedule, 0)
    except TimeoutError:
        if not timeout.expired():
            raise
        raise error() from None
