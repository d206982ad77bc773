"""Serving on one machine: the socket, uvicorn and a graceful exit."""

import asyncio
import ipaddress
import math
import signal
import socket
import time
from dataclasses import replace

import uvicorn

from forerun.errors import ForerunError, log
from forerun.server.access import Access
from forerun.server.app import create_app
from forerun.server.connections import Acceptor
from forerun.server.service import Service


def reserve(host: str, port: int) -> socket.socket:
    """Bind without listening, so that a taken port shows before the model is loaded."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP)
    except (OSError, UnicodeError) as error:
        raise _cannot_listen(host, port, error) from None
    family, kind, protocol, _, address = min(found, key=lambda entry: entry[0])  # IPv4 if both
    listener = socket.socket(family, kind, protocol)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind(address)
    except OSError as error:
        listener.close()
        raise _cannot_listen(host, port, error) from None
    return listener


def serve(service: Service, listener: socket.socket, access: Access) -> None:
    """Answer requests until SIGTERM or SIGINT, then finish the replies under way."""
    runtime, limits = service.runtime, service.limits
    host, port = listener.getsockname()[:2]
    is_exposed = not ipaddress.ip_address(host).is_loopback
    config = uvicorn.Config(
        create_app(service, replace(access, is_exposed=is_exposed)),
        loop="asyncio",  # and not uvloop where that happens to be installed
        h11_max_incomplete_event_size=limits.header_bytes,
        ws="none",
        lifespan="off",
        log_level="warning",
        access_log=False,
        server_header=False,
        timeout_keep_alive=math.ceil(limits.next_request_s),
    )
    server = _Server(config, service, listener)
    # uvicorn raises the signal again once it has stopped, which would make a clean exit a failure.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))
    try:
        listener.listen(config.backlog)
    except OSError as error:
        raise _cannot_listen(host, port, error) from None
    if access.api_key is None and is_exposed:
        log.warning("anyone who can reach this machine can use the server; set --api-key")
    log.info("listening on http://%s:%d/v1", f"[{host}]" if ":" in host else host, port)
    own = "localhost" if ipaddress.ip_address(host).is_unspecified else host
    log.info("the chat page is at http://%s:%d/", f"[{own}]" if ":" in own else own, port)
    server.run()
    if runtime.failure:
        raise runtime.failure


class _Server(uvicorn.Server):
    """uvicorn with our way of accepting connections, and of closing them at the end."""

    def __init__(self, config: uvicorn.Config, service: Service, listener: socket.socket) -> None:
        super().__init__(config)
        self._runtime, self._limits = service.runtime, service.limits
        self._listener = listener

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets=[])
        acceptor = Acceptor(self.config, self.server_state, self._limits)
        self._accepting = asyncio.create_task(acceptor.run(self._listener))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn waits for every connection to close, so one stalled client would keep it up."""
        self._accepting.cancel()
        await asyncio.wait([self._accepting])
        self._listener.close()
        if self._is_busy():
            log.info("finishing the replies under way; Ctrl-C drops them")
        closing = asyncio.create_task(super().shutdown(sockets))
        last_busy = time.monotonic()
        while not closing.done():
            await asyncio.wait([closing], timeout=0.05)
            if self._is_busy():
                last_busy = time.monotonic()
            if self.force_exit or time.monotonic() > last_busy + self._limits.last_read_s:
                for connection in list(self.server_state.connections):
                    connection.transport.abort()
        if self.server_state.tasks:  # dropped connections' handlers, about to notice
            await asyncio.wait(self.server_state.tasks, timeout=self._limits.last_read_s)
        closing.result()

    def _is_busy(self) -> bool:
        runtime = self._runtime
        return not runtime.failure and runtime.num_running + runtime.num_waiting > 0


def _cannot_listen(host: str, port: int, error: Exception) -> ForerunError:
    cause = getattr(error, "strerror", None) or "not a host name"
    return ForerunError(
        f"cannot listen on {host!r}, port {port} ({cause}); change --host or --port"
    )
