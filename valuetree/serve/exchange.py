"""One request for completions, from its body's first byte until it ends or its client leaves."""

import asyncio
import json
import time
import traceback
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from valuetree.config.serve import ServeSettings
from valuetree.runtime.console import logger, say
from valuetree.serve.catalog import Catalog
from valuetree.serve.metrics import Metrics
from valuetree.serve.orders import Order, take_order
from valuetree.serve.replies import Json, Reply
from valuetree.serve.schemas import ApiError, ChatBody, CompletionBody
from valuetree.serve.worker import Update, Worker

_CLIENT_LEFT = 499  # nginx's status for it.


@dataclass
class Service:
    """What all requests share."""

    settings: ServeSettings
    catalog: Catalog
    worker: Worker
    metrics: Metrics
    spell: Callable[[int], str]
    in_hand: int = 0


def error_response(error: ApiError) -> Response:
    """With the headers that its status calls for."""
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
    return JSONResponse(error.body(), error.status, headers.get(error.status))


class Exchange(Response):
    """A response that does its own work, so that one place frees it however it ends."""

    def __init__(self, service: Service, kind: type[CompletionBody] | type[ChatBody]) -> None:
        super().__init__()
        self._service = service
        self._kind = kind
        self._updates: asyncio.Queue[Update | Exception] = asyncio.Queue()
        self._started = time.monotonic()
        self._model = ""
        self._status = _CLIENT_LEFT

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Read the request, and answer it."""
        try:
            body = self._kind.read(await self._content(Request(scope, receive)))
            await self._admit(body, scope, receive, send)
        except ClientDisconnect:
            pass
        except Exception as error:
            await error_response(self._refusal(error))(scope, receive, send)
        finally:
            self._service.metrics.requests.labels(self._model, self._status).inc()

    async def _content(self, request: Request) -> bytes:
        most = self._service.settings.limits.max_body_kb
        content = bytearray()
        async for piece in request.stream():
            content += piece
            if len(content) > most * 1024:
                raise ApiError(f"the body is past this server's limit of {most} kB")
        return bytes(content)

    async def _admit(
        self, body: CompletionBody | ChatBody, scope: Scope, receive: Receive, send: Send
    ) -> None:
        service = self._service
        limits = service.settings.limits
        if service.in_hand >= limits.max_requests:
            message = f"the server has {limits.max_requests} requests in hand: try again soon"
            raise ApiError(message, status=429, code="rate_limit_exceeded")
        service.in_hand += 1
        try:
            # Tokenizing a long prompt would hold up every stream.
            order = await asyncio.to_thread(take_order, body, service.catalog, limits)
            self._model = order.model
            for job in order.jobs if service.settings.log_prompts else ():
                say(f"{order.model}: {json.dumps(job.task.prompt.content, ensure_ascii=False)}")
            await self._run(order, scope, receive, send)
        finally:
            service.in_hand -= 1

    async def _run(self, order: Order, scope: Scope, receive: Receive, send: Send) -> None:
        service = self._service
        reply = Reply(order, service.spell)
        loop = asyncio.get_running_loop()
        put = self._updates.put_nowait
        service.worker.submit(order, lambda update: loop.call_soon_threadsafe(put, update))
        if order.body.stream:
            answering = asyncio.create_task(self._stream(reply, send))
        else:
            answering = asyncio.create_task(self._whole(reply, scope, receive, send))
        leaving = asyncio.ensure_future(receive())  # After the body, only a disconnect can come.
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                answering.result()
        finally:
            answering.cancel()
            leaving.cancel()
            service.worker.withdraw(order)
            service.metrics.tokens.labels(self._model, "prompt").inc(reply.prompt_tokens)
            service.metrics.tokens.labels(self._model, "completion").inc(reply.completion_tokens)

    async def _whole(self, reply: Reply, scope: Scope, receive: Receive, send: Send) -> None:
        choices = []
        while reply.unfinished:
            choices.append(await self._next_choice(reply))
        response = JSONResponse(reply.whole(choices))
        self._succeed()
        await response(scope, receive, send)

    async def _stream(self, reply: Reply, send: Send) -> None:
        first = await self._next_choice(reply)  # Until then, a failure can still set the status.
        self._service.metrics.first_token_seconds.labels(self._model).observe(self._seconds())
        headers = {"Cache-Control": "no-cache"}
        response = StreamingResponse(self._events(reply, first), 200, headers, "text/event-stream")
        await response.stream_response(send)

    async def _events(self, reply: Reply, first: Json) -> AsyncIterator[str]:
        try:
            yield _event(reply.chunk([first]))
            while reply.unfinished:
                yield _event(reply.chunk([await self._next_choice(reply)]))
            if reply.ends_with_usage:
                yield _event(reply.chunk([]))
            self._succeed()
        except Exception as error:
            yield _event(self._refusal(error).body())
        yield "data: [DONE]\n\n"

    async def _next_choice(self, reply: Reply) -> Json:
        update = await self._updates.get()
        if isinstance(update, Exception):
            raise update
        return reply.choice(update)

    def _seconds(self) -> float:
        return time.monotonic() - self._started

    def _succeed(self) -> None:
        self._status = 200
        self._service.metrics.request_seconds.labels(self._model).observe(self._seconds())

    def _refusal(self, error: Exception) -> ApiError:
        refusal = ApiError.of(error)
        self._status = refusal.status
        if refusal.status >= 500:
            trace = "".join(traceback.format_exception(error))
            logger.error(f"a request for {self._model} failed:\n{trace}")
        return refusal


def _event(data: Json) -> str:
    """In ASCII, since some clients split lines at Unicode's other line breaks too."""
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"
