"""The routes."""

import time
from secrets import compare_digest

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from valuetree.serve.handlers import Handler, Service, error_response
from valuetree.serve.responses import Json
from valuetree.serve.schemas import ApiError, ChatBody, CompletionBody, TokenizeBody


def build_app(service: Service) -> FastAPI:
    """The application. Its requests wait until a thread runs the service's engine."""
    app = FastAPI(openapi_url=None)
    app.include_router(_guarded_routes(service))

    @app.get("/health")
    async def health() -> Json:
        return {"status": "ok"}

    @app.exception_handler(ApiError)
    async def refuse(request: Request, error: ApiError) -> Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: this server has POST /v1/chat/completions and /v1/completions"
        return error_response(ApiError(message, status=error.status_code))

    return app


def _guarded_routes(service: Service) -> APIRouter:
    """Those that need the key, if there is one."""
    key = service.settings.api_key
    started = int(time.time())

    async def check_key(request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        sent = given.encode("latin-1") if scheme.lower() == "bearer" else b""
        if key is not None and not compare_digest(sent, key.get_secret_value().encode()):
            raise ApiError("the API key is missing or wrong", status=401, code="invalid_api_key")

    router = APIRouter(dependencies=[Depends(check_key)])

    @router.post("/v1/completions")
    async def completions() -> Response:
        return Handler(service, CompletionBody)

    @router.post("/v1/chat/completions")
    async def chat_completions() -> Response:
        return Handler(service, ChatBody)

    @router.post("/tokenize")
    async def tokenize() -> Response:
        return Handler(service, TokenizeBody)

    @router.get("/v1/models")
    async def cards() -> Json:
        return {"object": "list", "data": [await card(name) for name in service.models.by_name]}

    @router.get("/v1/models/{name:path}")
    async def card(name: str) -> Json:
        model = service.models.find(name)
        window = service.models.window(model.settings.roles)
        about = {"id": name, "object": "model", "created": started, "owned_by": "valuetree"}
        return about | {"max_model_len": window, "system_fingerprint": model.fingerprint}

    @router.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return router
