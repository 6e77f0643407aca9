"""One request, from its body's first byte until it ends or its client leaves."""

import asyncio
import json
import time
import traceback
from collections.abc import AsyncIterator, Sequence

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from valuetree.config.serve import ServeSettings
from valuetree.decode.engine.engine import Watcher
from valuetree.decode.engine.jobs import Decided, Event, Failed, Finished, Job
from valuetree.decode.engine.threads import SharedEngine
from valuetree.decode.tree import Prefix
from valuetree.runtime.console import logger, say
from valuetree.serve.metrics import Metrics
from valuetree.serve.models import ServedModels
from valuetree.serve.requests import CheckedRequest, check_request, tokenize
from valuetree.serve.responses import ResponseBuilder
from valuetree.serve.schemas import AnyBody, ApiError, Json, TokenizeBody

_CLIENT_LEFT = 499  # nginx's status for it.
_OF_A_PROXY = ("forwarded", "x-forwarded-for", "x-real-ip")


class Service:
    """What all requests share."""

    def __init__(self, settings: ServeSettings, models: ServedModels) -> None:
        self.settings = settings
        self.models = models
        self.watchers: dict[Job, Watcher] = {}
        self.engine = SharedEngine(self._watch)
        self.in_hand = 0
        self.metrics = Metrics(models.caches, self.engine, lambda: self.in_hand)

    def _watch(self, event: Decided | Finished, path: Sequence[Prefix]) -> None:
        if watcher := self.watchers.get(event.job):
            watcher(event, path)


class Handler(Response):
    """A response that does its own work, so that one place frees it however it ends."""

    def __init__(self, service: Service, kind: type[AnyBody]) -> None:
        super().__init__()
        self._service = service
        self._kind = kind
        self._parts: asyncio.Queue[Json | Exception | None] = asyncio.Queue()
        """The whole response, or the chunks of a stream, and then None."""
        self._started = time.monotonic()
        self._model = ""
        self._status = _CLIENT_LEFT

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Read the request, and answer it."""
        service = self._service
        most = service.settings.limits.max_requests
        service.in_hand += 1
        try:
            if service.in_hand > most:
                message = f"the server has {most} requests in hand: try again soon"
                raise ApiError(message, status=429, code="rate_limit_exceeded")
            await self._answer(Request(scope, receive), send)
        except (ClientDisconnect, asyncio.CancelledError):  # Or the time to shut down is up.
            pass
        except Exception as error:
            await self._refusal(error).response()(scope, receive, send)
        finally:
            service.in_hand -= 1
            service.metrics.requests.labels(self._model, self._status).inc()

    async def _answer(self, http: Request, send: Send) -> None:
        """Reading a large body, or tokenizing it, would hold up every stream on this thread."""
        settings = self._service.settings
        models = self._service.models
        most_kb = settings.limits.max_body_kb
        content = bytearray()
        async for piece in http.stream():
            content += piece
            if len(content) > most_kb * 1024:
                raise ApiError(f"the body is past this server's limit of {most_kb} kB")
        body = await asyncio.to_thread(self._kind.read, content)
        if isinstance(body, TokenizeBody):
            ids = await asyncio.to_thread(tokenize, body, models)
            self._status = 200
            await JSONResponse({"tokens": ids, "count": len(ids)})(http.scope, http.receive, send)
            return
        assert isinstance(body, AnyBody)
        is_local = settings.is_loopback and not any(name in http.headers for name in _OF_A_PROXY)
        shares = is_local if settings.share_prompts is None else settings.share_prompts
        salt = body.cache_salt or ("" if shares else None)
        request = await asyncio.to_thread(check_request, body, models, settings.limits, salt)
        self._model = request.model
        for job in request.jobs if settings.log_prompts else ():
            say(f"{request.model}: {json.dumps(job.task.prompt.content, ensure_ascii=False)}")
        await self._run(request, http, send)

    async def _run(self, request: CheckedRequest, http: Request, send: Send) -> None:
        service = self._service
        builder = ResponseBuilder(request, service.models.spelling)
        loop = asyncio.get_running_loop()

        def watch(event: Decided | Finished, path: Sequence[Prefix]) -> None:
            for part in builder.add(event, path):
                loop.call_soon_threadsafe(self._parts.put_nowait, part)

        def post_failure(event: Event) -> None:
            if isinstance(event, Failed) and event.job in service.watchers:
                loop.call_soon_threadsafe(self._parts.put_nowait, event.error)

        service.watchers.update(dict.fromkeys(request.jobs, watch))
        service.engine.submit(request.jobs, post_failure)
        answering = asyncio.create_task(self._send(bool(request.body.stream), http, send))
        leaving = asyncio.ensure_future(http.receive())  # Now only a disconnect can come.
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                answering.result()
        finally:
            answering.cancel()
            leaving.cancel()
            for job in request.jobs:
                del service.watchers[job]
            service.engine.withdraw(request.jobs)
            for kind, count in builder.tokens.items():
                service.metrics.tokens.labels(self._model, kind).inc(count)

    async def _send(self, streams: bool, http: Request, send: Send) -> None:
        first = await self._next_part()  # Until then, a failure can still set the status.
        if streams:
            self._service.metrics.first_token_seconds.labels(self._model).observe(self._seconds())
            headers = {"Cache-Control": "no-cache"}
            stream = StreamingResponse(self._events(first), 200, headers, "text/event-stream")
            await stream.stream_response(send)
        else:
            response = JSONResponse(first)
            self._succeed()
            await response(http.scope, http.receive, send)

    async def _events(self, part: Json | None) -> AsyncIterator[str]:
        try:
            while part:
                yield _event(part)
                part = await self._next_part()
            self._succeed()
        except Exception as error:
            yield _event(self._refusal(error).body())
        yield "data: [DONE]\n\n"

    async def _next_part(self) -> Json | None:
        part = await self._parts.get()
        if isinstance(part, Exception):
            raise part
        return part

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
