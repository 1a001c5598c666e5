"""Assembles the routes."""

from collections.abc import Collection
from importlib import metadata
from pathlib import Path

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse, PlainTextResponse
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException

from msa_core.errors import InvalidArgument, NotFound, quoted
from msa_core.proto import api
from msa_core.runtime.waits import Waits
from msa_core.telemetry.node_metrics import CONTENT_TYPE
from msa_server.gateway.access.guard import Guard
from msa_server.gateway.app import Gateway
from msa_server.gateway.catalog.bank_settings import DEFAULT_ENCODERS
from msa_server.gateway.catalog.keys import EVERY_BANK
from msa_server.gateway.probed import ProbedGateway
from msa_server.http.anthropic.routes import anthropic_routes
from msa_server.http.caller import caller_routes
from msa_server.http.edge import Edge
from msa_server.http.failures import Failure, invalid, refusal
from msa_server.http.mcp import McpEndpoint
from msa_server.http.openai.banks import ChatBanks
from msa_server.http.openai.chats import Chats
from msa_server.http.openai.embeddings import embedding_routes
from msa_server.http.openai.files import Files, file_routes
from msa_server.http.openai.names import ModelNames
from msa_server.http.openai.responses.routes import response_routes
from msa_server.http.openai.routes import openai_routes
from msa_server.http.openai.store_files import StoreFiles
from msa_server.http.openai.store_routes import batch_routes, store_file_routes, store_routes
from msa_server.http.openai.stores import Stores
from msa_server.http.openai.tokenizing import tokenizer_routes
from msa_server.http.rest import bank_routes, document_routes, question_routes

_PAGE = Path(__file__).parent / "page"


def build_app(gateway: Gateway, hosts: Collection[str], requests: Waits) -> FastAPI:
    """`hosts` are further names that it may be called by. Giving up `requests` fails those under way."""
    app = FastAPI(
        title="msa-server",
        version=metadata.version("msa-server"),
        # These pages would load scripts from other hosts.
        docs_url=None,
        redoc_url=None,
        # Clients turn /banks/B/documents/.. into /banks/B/, which mustn't lead on to the bank itself.
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
    )
    upload_seconds = gateway.settings.upload_seconds
    app.add_middleware(Edge, gateway.keyring, {host.lower() for host in hosts}, requests, upload_seconds)
    guard = gateway.guarded()
    # Only to describe it in OpenAPI: the edge and the guard do the checking.
    key = Depends(HTTPBearer(auto_error=False, description="Needed once the server has keys."))
    rest = (question_routes(guard), document_routes(guard), bank_routes(guard, gateway.catalog))
    app.add_route("/mcp", McpEndpoint(gateway, guard))  # type: ignore[arg-type]
    names = ModelNames(gateway.models, gateway.settings.served_names)
    for routes in (*_stock_routes(gateway, guard, names), *rest, caller_routes(gateway, guard, names)):
        app.include_router(
            routes, dependencies=[key], responses={"default": {"model": Failure, "description": "An error"}}
        )

    @app.get("/health")
    async def health() -> JSONResponse:
        """200 once every role serves and the corpus given at start-up is in, else 503. It needs no key."""
        return JSONResponse({"ready": gateway.ready}, status_code=200 if gateway.ready else 503)

    @app.get("/version")
    async def version() -> dict[str, str]:
        """It needs no key."""
        return {"version": app.version}

    @app.get("/metrics", dependencies=[key], response_class=PlainTextResponse)
    async def metrics() -> Response:
        """For Prometheus. With keys it needs admin on every bank; `--metrics-port` needs none."""
        guard.require(api.SCOPE_ADMIN, EVERY_BANK)
        return Response(await ProbedGateway(gateway).metrics(), media_type=CONTENT_TYPE)

    @app.get("/", include_in_schema=False)
    async def page() -> FileResponse:
        return FileResponse(_PAGE / "index.html")

    @app.exception_handler(RequestValidationError)
    async def invalid_request(request: Request, error: RequestValidationError) -> Response:
        return refusal(invalid(error.errors(), request.headers.get("content-type", "")))

    @app.exception_handler(HTTPException)
    async def unrouted(request: Request, error: HTTPException) -> Response:
        kind = NotFound if error.status_code == 404 else InvalidArgument
        message = f"{request.method} {quoted(request.scope['path'])}: {error.detail}"
        return refusal(kind(message), error.status_code, error.headers)

    app.mount("/page", StaticFiles(directory=_PAGE))
    return app


def _stock_routes(gateway: Gateway, guard: Guard, names: ModelNames) -> list[APIRouter]:
    """Those of other services' APIs."""
    catalog = gateway.catalog
    chats = Chats(guard, names, ChatBanks(gateway))
    files, stores = Files(catalog), Stores(guard, catalog)
    store_files = StoreFiles(guard, catalog, stores, files)

    of_several_calls = APIRouter(dependencies=[Depends(guard.admit_once)])
    for routes in (
        response_routes(chats, stores, catalog),
        file_routes(files, store_files.remove_everywhere),
        store_routes(stores, store_files, files),
        store_file_routes(stores, store_files),
        batch_routes(stores, store_files, catalog),
    ):
        of_several_calls.include_router(routes)
    encoders = {*DEFAULT_ENCODERS.values(), *gateway.settings.encoders.values()}
    return [
        openai_routes(guard, chats),
        anthropic_routes(guard, chats),
        tokenizer_routes(guard, names),
        embedding_routes(guard, names, encoders),
        of_several_calls,
    ]
