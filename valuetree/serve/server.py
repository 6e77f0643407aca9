"""The HTTP server on a thread of its own, with its deadlines, and the engine on the caller's."""

import asyncio
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from valuetree.config.serve import ServeSettings
from valuetree.serve.app import build_app
from valuetree.serve.handlers import Service
from valuetree.serve.models import ServedModels

_LOOKS = 30  # At a connection, within its timeout.


class Server:
    """It logs no requests. To stop it, set `http.should_exit`."""

    def __init__(self, settings: ServeSettings, models: ServedModels) -> None:
        service = Service(settings, models)
        self._engine = service.engine
        config = uvicorn.Config(
            build_app(service),
            http=_with_deadline(settings.limits.client_timeout),
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            timeout_graceful_shutdown=settings.limits.shutdown_timeout,
        )
        self.http = uvicorn.Server(config)

    def run(self, listening: socket.socket, when_closed: Callable[[], None] = lambda: None) -> None:
        """Serve until stopped. Call it on the thread that loaded the models.

        On any other, OpenMP would start a second team of threads, and then sleep between products.
        `when_closed` is called after the last request, even if a step of the engine never ends.
        """
        with ThreadPoolExecutor(1, "http") as thread:
            answering = thread.submit(self.http.run, [listening])
            answering.add_done_callback(lambda _: self._engine.close())
            answering.add_done_callback(lambda _: when_closed())
            self._engine.serve()
        answering.result()


def _with_deadline(timeout: float) -> type[asyncio.Protocol]:
    class Connection(H11Protocol):
        """Dropped once its client has kept one request waiting, to read or to write, for too long.

        uvicorn times only the pause between two requests.
        """

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self._look(cycle=None, waits=0)

        def _look(self, cycle: Any, waits: int) -> None:
            if self not in self.connections:
                return
            if self.cycle is not cycle:  # A new request has begun.
                waits = 0
            is_ours = self.cycle and not self.cycle.more_body and not self.cycle.response_complete
            if not is_ours or self.transport.get_write_buffer_size():
                waits += 1
            if waits > _LOOKS:
                self.transport.abort()
            else:
                self.loop.call_later(timeout / _LOOKS, self._look, self.cycle, waits)

    return Connection
