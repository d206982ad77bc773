"""Accepting connections, and closing those whose clients do nothing.

uvicorn's own limits do not cover this. `timeout_keep_alive` starts only after a response and ends
at the next byte, and `limit_concurrency` accepts every connection and then answers all with 503.
"""

import asyncio
import resource
import socket
import time
from functools import partial
from typing import Any

import h11
import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

from forerun.errors import log
from forerun.server.service import Limits

_FILE_SHARE = 0.75  # of `ulimit -n`; the rest is for the model's files, pipes and imports
_GRACE_S = 0.5  # for a client to speak, before its connection may be closed to make room
_RETRY_S = 0.05
_READ_BYTES = 32 * 2**10  # asyncio's 256 KiB from every connection at once would outgrow the limits


class Connection(H11Protocol):
    """uvicorn's HTTP/1.1 with deadlines. Unlike httptools, h11 limits the size of headers."""

    def __init__(self, config: uvicorn.Config, state: ServerState, limits: Limits) -> None:
        super().__init__(config, state, app_state={})
        self.last_active = time.monotonic()
        self._limits = limits
        self._request_deadline = self.loop.call_later(limits.first_request_s, self._drop_if_idle)
        self._write_deadline: asyncio.TimerHandle | None = None

    @property
    def is_idle(self) -> bool:
        """No request is under way. Part of one's headers may have arrived."""
        return self.cycle is None or self.cycle.response_complete

    @property
    def waits_for_client(self) -> bool:
        return self.is_idle or self.cycle.more_body or self.flow.write_paused

    def connection_made(self, transport: Any) -> None:
        transport.max_size = _READ_BYTES
        super().connection_made(transport)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if not self.is_idle:  # headers sent a byte at a time earn nothing
            self.last_active = time.monotonic()

    def on_response_complete(self) -> None:
        self.last_active = time.monotonic()
        self.cycle.body = bytearray()  # what had arrived of a refused body
        self._request_deadline.cancel()
        self._request_deadline = self.loop.call_later(
            self._limits.next_request_s, self._drop_if_idle
        )
        super().on_response_complete()

    def send_400_response(self, msg: str) -> None:
        """Bad framing can turn up in mid-body, where uvicorn would answer a request twice."""
        if not self.is_idle:
            self.cycle.disconnected = True
        if self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            super().send_400_response(msg)
        else:
            self.transport.abort()

    def pause_writing(self) -> None:
        self.last_active = time.monotonic()
        self._write_deadline = self.loop.call_later(self._limits.stall_s, self._drop_unread)
        super().pause_writing()

    def resume_writing(self) -> None:
        if self._write_deadline:
            self._write_deadline.cancel()
        super().resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self._request_deadline.cancel()
        if self._write_deadline:
            self._write_deadline.cancel()
        super().connection_lost(exc)
        self._unset_keepalive_if_required()  # after a reset, uvicorn's timer would keep us alive

    def _drop_if_idle(self) -> None:
        if self.is_idle:
            self.transport.abort()  # `close` would wait for the client to read what is unsent

    def _drop_unread(self) -> None:
        log.warning("dropped a client that had stopped reading")
        self.transport.abort()


class Acceptor:
    """Keeps to the limit on connections. asyncio's own server accepts until no file is left."""

    def __init__(self, config: uvicorn.Config, state: ServerState, limits: Limits) -> None:
        self._new_connection = partial(Connection, config, state, limits)
        self._open: set[Any] = state.connections
        self._opening: set[asyncio.Task[None]] = set()
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._most = limits.connections
        if files != resource.RLIM_INFINITY:
            self._most = min(self._most, int(_FILE_SHARE * files))

    async def run(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        while True:
            try:
                client, _ = await asyncio.get_running_loop().sock_accept(listener)
            except (OSError, MemoryError):  # the client has gone already, or the system is short
                await asyncio.sleep(_RETRY_S)
                continue
            await self._make_room()
            task = asyncio.create_task(self._connect(client))
            self._opening.add(task)
            task.add_done_callback(self._opening.discard)

    async def _connect(self, client: socket.socket) -> None:
        try:
            await asyncio.get_running_loop().connect_accepted_socket(self._new_connection, client)
        except OSError:  # reset while it waited
            client.close()

    async def _make_room(self) -> None:
        """Close the connection that has been silent longest, so that silence locks nobody out."""
        while len(self._open) + len(self._opening) >= self._most:
            if self._opening:  # one that is nearly open would count twice
                await asyncio.wait(self._opening)
                continue
            waiting = (each for each in self._open if each.waits_for_client)
            longest = min(waiting, key=lambda each: each.last_active, default=None)
            if longest and time.monotonic() > longest.last_active + _GRACE_S:
                longest.transport.abort()
                await asyncio.sleep(0)
            else:
                await asyncio.sleep(_RETRY_S)
