"""The routes, and the HTTP server around them."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cache
from secrets import compare_digest

import uvicorn
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from valuetree.config.serve import ServeSettings
from valuetree.serve.catalog import Catalog
from valuetree.serve.exchange import Exchange, Service, error_response
from valuetree.serve.metrics import Metrics
from valuetree.serve.replies import Json
from valuetree.serve.schemas import ApiError, ChatBody, CompletionBody
from valuetree.serve.worker import Worker


def build_server(settings: ServeSettings, catalog: Catalog) -> uvicorn.Server:
    """A server that is yet to `run`. It logs no requests."""
    app = build_app(settings, catalog)
    return uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, lifespan="on"))


def build_app(settings: ServeSettings, catalog: Catalog) -> FastAPI:
    """The application. The engine's thread runs for as long as it does."""
    worker = Worker(catalog.model)
    metrics = Metrics(catalog, worker)
    service = Service(settings, catalog, worker, metrics, cache(catalog.tokenization.spell))
    metrics.in_hand.set_function(lambda: service.in_hand)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        worker.start()
        try:
            yield
        finally:
            worker.stop()

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.include_router(_guarded_routes(service))

    @app.get("/health")
    async def health() -> Json:
        return {"status": "ok"}

    @app.exception_handler(ApiError)
    async def refuse(request: Request, error: ApiError) -> Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        return error_response(ApiError(error.detail, status=error.status_code))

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
        return Exchange(service, CompletionBody)

    @router.post("/v1/chat/completions")
    async def chat_completions() -> Response:
        return Exchange(service, ChatBody)

    @router.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [await model(name) for name in service.catalog.offers]}

    @router.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        roles = service.catalog.find(name).settings.roles
        card = {"id": name, "object": "model", "created": started, "owned_by": "valuetree"}
        return card | {"max_model_len": service.catalog.window(roles)}

    @router.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return router
