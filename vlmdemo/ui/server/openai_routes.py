"""`/v1/models` and `/v1/chat/completions`. They are outside Gradio's routes, so they keep their own door."""

import json
import logging
import secrets
import tempfile
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from contextlib import aclosing, closing
from pathlib import Path

import anyio
from pydantic import ValidationError
from starlette.background import BackgroundTask
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from vlmdemo.api.completions import CompletionRequest, Json, build_conversation, join_chunks, stream_chunks
from vlmdemo.core.errors import Busy, ServerFailure, UserError
from vlmdemo.core.settings import Settings
from vlmdemo.engine.checkpoints import resolve
from vlmdemo.engine.engine import Engine
from vlmdemo.ui.model_picker import ModelPicker
from vlmdemo.ui.server.access import is_proxied
from vlmdemo.ui.server.call_limiter import CallLimiter

_LARGEST_BODY = 100_000_000
_STATUSES: dict[type, int] = {Busy: 429, ServerFailure: 502}
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
    500: "server_error",
    502: "server_error",
}

log = logging.getLogger(__name__)


class _Refusal(UserError):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param


class OpenAIRoutes:
    def __init__(self, engine: Engine, picker: ModelPicker, settings: Settings, call_limiter: CallLimiter) -> None:
        self._engine, self._picker, self._settings, self._call_limiter = engine, picker, settings, call_limiter
        self.routes = [
            Route("/v1/models", self._guarded(self._models)),
            Route("/v1/models/{id:path}", self._guarded(self._models)),
            Route("/v1/chat/completions", self._guarded(self._complete), methods=["POST"]),
        ]

    def _guarded(
        self, respond: Callable[[Request, str], Awaitable[Response]]
    ) -> Callable[[Request], Awaitable[Response]]:
        async def guarded(request: Request) -> Response:
            try:
                # A browser names the page that makes it call. Programs and desktop apps name no web page.
                if request.headers.get("origin", "").startswith(("http", "null")):
                    raise _Refusal(403, "A web page may not call this endpoint. Call it from a program.")
                with self._picker.use_menu_for(request.headers):
                    return await respond(request, self._login(request))
            except Exception as error:
                status, body = _error(error)
                return JSONResponse(body, status, {"Retry-After": "2"} if status == 429 else None)

        return guarded

    def _login(self, request: Request) -> str:
        key = request.headers.get("authorization", "").partition(" ")[2].strip().encode("latin-1")
        for name, password in self._settings.login:
            if secrets.compare_digest(key, f"{name}:{password}".encode()):
                return name
        if self._settings.login:
            raise _Refusal(401, "This server has a login. Give name:password as the API key.", "invalid_api_key")
        return ""

    async def _models(self, request: Request, login: str) -> Response:
        offers = await run_in_threadpool(self._picker.list_models)
        cards = [{"id": each.model, "object": "model", "created": 0, "owned_by": "vlmdemo"} for each in offers]
        if not (id := request.path_params.get("id")):
            return JSONResponse({"object": "list", "data": cards})
        if card := next((each for each in cards if each["id"] == id), None):
            return JSONResponse(card)
        raise _Refusal(404, "This server has no such model.", "model_not_found", "model")

    async def _complete(self, request: Request, login: str) -> Response:
        body = bytearray()
        async for piece in request.stream():
            body += piece
            if len(body) > _LARGEST_BODY:
                raise _Refusal(413, f"The request is larger than {_LARGEST_BODY // 10**6} MB. Send smaller pictures.")
        asked = CompletionRequest.model_validate_json(body)
        parts = _on_threads(self._chunks(asked, login, request), request)
        if not asked.stream:
            async with aclosing(parts):
                done = [each async for each in parts]
            return JSONResponse(join_chunks(done)) if done else Response(status_code=499)
        first = await anext(parts, None)  # so that a refusal still gets its status
        events = _events(first, parts, bool((asked.stream_options or {}).get("include_usage")))
        headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
        return StreamingResponse(events, 200, headers, "text/event-stream", BackgroundTask(_close, parts))

    def _chunks(self, asked: CompletionRequest, login: str, request: Request) -> Generator[Json | None, None, None]:
        try:
            self._picker.check_allowed(asked.model)
            checkpoint = resolve(asked.model)
        except UserError as error:
            raise _Refusal(404, str(error), "model_not_found", "model") from None
        if self._engine.device.zero_gpu and not checkpoint.server:
            raise _Refusal(501, "ZeroGPU lends its GPU only to Gradio's own calls. Use gradio_client and /chat here.")
        # Strangers may share an address, and must not share what the model remembers.
        is_owner = self._settings.is_private and not is_proxied(request.headers)
        visitor = f"v1 {login}" if login or is_owner else f"v1 {secrets.token_hex(12)}"
        address = request.client.host if request.client else ""
        with self._call_limiter.admit(login or address), tempfile.TemporaryDirectory(prefix="vlmdemo-") as folder:
            conversation = build_conversation(asked, Path(folder), self._settings, visitor)
            with closing(stream_chunks(asked, conversation, self._engine)) as parts:
                yield from parts


async def _on_threads(parts: Generator[Json | None, None, None], request: Request) -> AsyncGenerator[Json, None]:
    """A caller who hangs up stops the model."""
    try:
        while (part := await run_in_threadpool(next, parts, False)) is not False:
            if await request.is_disconnected():
                return
            if isinstance(part, dict):
                yield part
    finally:
        with anyio.CancelScope(shield=True):
            await run_in_threadpool(parts.close)


async def _close(parts: AsyncGenerator[Json, None]) -> None:
    await parts.aclose()


async def _events(part: Json | None, rest: AsyncGenerator[Json, None], with_usage: bool) -> AsyncGenerator[str, None]:
    try:
        while part:
            usage = part.pop("usage", None)
            yield f"data: {json.dumps(part)}\n\n"
            if usage and with_usage:
                head = {name: part[name] for name in ("id", "object", "created", "model")}
                yield f"data: {json.dumps(head | {'choices': [], 'usage': usage})}\n\n"
            part = await anext(rest, None)
    except Exception as error:
        yield f"data: {json.dumps(_error(error)[1])}\n\n"
    yield "data: [DONE]\n\n"


def _error(error: Exception) -> tuple[int, Json]:
    if isinstance(error, ValidationError):
        deepest = max(error.errors(), key=lambda each: len(each["loc"]))
        where = ".".join(str(part) for part in deepest["loc"] if "[" not in str(part))
        error = _Refusal(400, f"{where or 'The request'} cannot be used: {deepest['msg']}.", param=where or None)
    if not isinstance(error, UserError):
        log.error("A completion failed", exc_info=error)
        error = _Refusal(500, "The answer failed. The server's log has the cause.")
    status = error.status if isinstance(error, _Refusal) else _STATUSES.get(type(error), 400)
    about = {"type": _TYPES.get(status, "invalid_request_error")}
    return status, {
        "error": {"message": str(error), **about} | {name: getattr(error, name, None) for name in ("param", "code")}
    }
