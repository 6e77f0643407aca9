"""The routes."""

from collections.abc import Callable
from functools import partial
from secrets import compare_digest

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from valuetree.serve.handlers import Handler, Service
from valuetree.serve.playground import playground
from valuetree.serve.schemas import ELSEWHERE, ApiError, ChatBody, CompletionBody, TokenizeBody


def build_app(service: Service) -> Starlette:
    """The application. Its requests wait until a thread runs the service's engine."""
    models = service.models
    key = service.settings.api_key

    def guarded(method: str, path: str, respond: Callable[..., Response]) -> Route:
        async def endpoint(request: Request) -> Response:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            sent = given.encode("latin-1") if scheme.lower() == "bearer" else b""
            if key is None or compare_digest(sent, key.get_secret_value().encode()):
                return respond(**request.path_params)
            raise ApiError("the API key is missing or wrong", status=401, code="invalid_api_key")

        return Route(path, endpoint, methods=[method])

    def cards() -> Response:
        return JSONResponse({"object": "list", "data": list(map(models.card, models.by_name))})

    def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    routes = [
        Route("/", playground()),
        Route("/health", JSONResponse({"status": "ok"})),
        guarded("POST", "/v1/completions", partial(Handler, service, CompletionBody)),
        guarded("POST", "/v1/chat/completions", partial(Handler, service, ChatBody)),
        guarded("POST", "/tokenize", partial(Handler, service, TokenizeBody)),
        guarded("GET", "/v1/models", cards),
        guarded("GET", "/v1/models/{name:path}", lambda name: JSONResponse(models.card(name))),
        guarded("GET", "/metrics", metrics),
    ]
    return Starlette(routes=routes, exception_handlers={ApiError: _refuse, HTTPException: _refuse})


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        ours = "this server has POST /v1/chat/completions and /v1/completions"
        error = ApiError(f"{error.detail}: {ours}. {ELSEWHERE}", status=error.status_code)
    return ApiError.of(error).response()
