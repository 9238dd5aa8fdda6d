"""The routes of the OpenAI-compatible API: `/v1/models` and `/v1/chat/completions`.

They are outside Gradio's routes, so they check the login and the request's origin themselves. This module handles
HTTP only. `api/completions.py` and `api/chunks.py` translate between OpenAI's JSON and a conversation.
"""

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
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from vlmdemo.api.chunks import join_chunks, stream_chunks
from vlmdemo.api.completions import CompletionRequest, Json, build_conversation
from vlmdemo.core.errors import Busy, ServerFailure, UserError
from vlmdemo.core.settings import Settings
from vlmdemo.engine.checkpoints import resolve
from vlmdemo.engine.engine import Engine
from vlmdemo.ui.model_picker import ModelPicker
from vlmdemo.ui.server.access import is_proxied
from vlmdemo.ui.server.call_limiter import CallLimiter

_MAX_BODY_MB = 100
_CLIENT_CLOSED_REQUEST = 499  # This status is nginx's convention.
_STATUS_BY_ERROR_CLASS: dict[type, int] = {Busy: 429, ServerFailure: 502}
_OPENAI_ERROR_TYPE_BY_STATUS = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
    500: "server_error",
    502: "server_error",
}
_END_OF_CHUNKS = object()

log = logging.getLogger(__name__)


class _ApiError(UserError):
    """An error with its HTTP status, and the `code` and `param` fields of OpenAI's error format."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param


class OpenAIRoutes:
    """The handlers of the API. Add `routes` to the server."""

    def __init__(self, engine: Engine, picker: ModelPicker, settings: Settings, call_limiter: CallLimiter) -> None:
        self._engine = engine
        self._picker = picker
        self._settings = settings
        self._call_limiter = call_limiter
        self.routes = [
            Route("/v1/models", self._add_guard(self._describe_models)),
            Route("/v1/models/{id:path}", self._add_guard(self._describe_models)),
            Route("/v1/chat/completions", self._add_guard(self._complete_chat), methods=["POST"]),
        ]

    def _add_guard(
        self, handler: Callable[[Request, str], Awaitable[Response]]
    ) -> Callable[[Request], Awaitable[Response]]:
        """Wrap a handler so that it gets the caller's login, refuses web pages, and reports errors as OpenAI does."""

        async def handle(request: Request) -> Response:
            try:
                # A browser sends the origin of the page that makes the call, which is "null" for a sandboxed page.
                # Programs send no origin, and desktop apps send one that is not a web address.
                if request.headers.get("origin", "").startswith(("http", "null")):
                    raise _ApiError(403, "A web page may not call this endpoint. Call it from a program.")
                with self._picker.use_menu_for(request.headers):
                    username = self._authenticate(request)
                    return await handler(request, username)
            except ClientDisconnect:  # The caller left during its upload.
                return Response(status_code=_CLIENT_CLOSED_REQUEST)
            except Exception as error:
                api_error = _to_api_error(error)
                headers = {"Retry-After": "2"} if api_error.status == 429 else None
                return JSONResponse(_format_error(api_error), status_code=api_error.status, headers=headers)

        return handle

    def _authenticate(self, request: Request) -> str:
        """Return the name of the login that the API key gives, or an empty string if the server has no logins."""
        _scheme, _, api_key = request.headers.get("authorization", "").partition(" ")
        # Starlette decodes headers as Latin-1, so this gives back the bytes that were sent.
        api_key_bytes = api_key.strip().encode("latin-1")
        for username, password in self._settings.login:
            if secrets.compare_digest(api_key_bytes, f"{username}:{password}".encode()):
                return username
        if self._settings.login:
            message = "This server has a login. Give name:password as the API key."
            raise _ApiError(401, message, code="invalid_api_key")
        return ""

    async def _describe_models(self, request: Request, username: str) -> Response:
        """Respond with the list of models, or with the one model that the path names."""
        models = await run_in_threadpool(self._picker.list_models)
        cards = [{"id": info.model, "object": "model", "created": 0, "owned_by": "vlmdemo"} for info in models]
        model_id = request.path_params.get("id")
        if not model_id:
            return JSONResponse({"object": "list", "data": cards})
        for card in cards:
            if card["id"] == model_id:
                return JSONResponse(card)
        raise _ApiError(404, "This server has no such model.", code="model_not_found", param="model")

    async def _complete_chat(self, request: Request, username: str) -> Response:
        """Respond with a chat completion, as one JSON object or as a stream of server-sent events."""
        completion = CompletionRequest.model_validate_json(await _read_body(request))
        chunk_stream = _iterate_in_threads(self._generate_chunks(completion, username, request), request)
        if not completion.stream:
            async with aclosing(chunk_stream):
                all_chunks = [chunk async for chunk in chunk_stream]
            if not all_chunks:
                return Response(status_code=_CLIENT_CLOSED_REQUEST)
            return JSONResponse(join_chunks(all_chunks))
        # Wait for the first chunk before the response starts, so that an early error still gets its own status.
        first_chunk = await anext(chunk_stream, None)
        include_usage = bool((completion.stream_options or {}).get("include_usage"))
        return StreamingResponse(
            _format_event_stream(first_chunk, chunk_stream, include_usage),
            headers={"Cache-Control": "no-store", "X-Accel-Buffering": "no"},
            media_type="text/event-stream",
            background=BackgroundTask(_close_stream, chunk_stream),
        )

    def _generate_chunks(
        self, completion: CompletionRequest, username: str, request: Request
    ) -> Generator[Json | None, None, None]:
        """Run the model, and yield the completion's chunks. Yield None for a step that adds nothing to send."""
        try:
            self._picker.check_allowed(completion.model)
            checkpoint = resolve(completion.model)
        except UserError as error:
            raise _ApiError(404, str(error), code="model_not_found", param="model") from None
        if self._engine.device.zero_gpu and not checkpoint.server:
            raise _ApiError(501, "ZeroGPU lends its GPU only to Gradio's own calls. Use gradio_client and /chat here.")
        visitor_id = self._make_visitor_id(username, request)
        ip_address = request.client.host if request.client else ""
        with self._call_limiter.admit(username or ip_address), tempfile.TemporaryDirectory(prefix="vlmdemo-") as folder:
            conversation = build_conversation(completion, Path(folder), self._settings, visitor_id)
            with closing(stream_chunks(completion, conversation, self._engine)) as chunk_stream:
                yield from chunk_stream

    def _make_visitor_id(self, username: str, request: Request) -> str:
        """Return the id under which a call uses the engine's caches. Its prefix keeps it apart from other APIs' ids."""
        is_machine_owner = self._settings.is_private and not is_proxied(request.headers)
        if username or is_machine_owner:
            return f"v1 {username}"
        # Strangers may share an IP address, and must not share cached prompts, so each call gets an id of its own.
        return f"v1 {secrets.token_hex(12)}"


async def _read_body(request: Request) -> bytearray:
    """Read a request's body, and refuse it as soon as it is too large."""
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > _MAX_BODY_MB * 1_000_000:
            raise _ApiError(413, f"The request is larger than {_MAX_BODY_MB} MB. Send smaller pictures.")
    return body


async def _iterate_in_threads(
    chunk_stream: Generator[Json | None, None, None], request: Request
) -> AsyncGenerator[Json, None]:
    """Yield the chunks of a blocking generator without blocking the event loop. Stop the model if the caller leaves."""
    try:
        while True:
            chunk = await run_in_threadpool(next, chunk_stream, _END_OF_CHUNKS)
            if chunk is _END_OF_CHUNKS or await request.is_disconnected():
                return
            if isinstance(chunk, dict):
                yield chunk
    finally:
        # Closing the generator stops the model, which must happen even if this task has been cancelled.
        with anyio.CancelScope(shield=True):
            await run_in_threadpool(chunk_stream.close)


async def _close_stream(chunk_stream: AsyncGenerator[Json, None]) -> None:
    """Close a stream. BackgroundTask would not recognize `aclose` itself as a function to await."""
    await chunk_stream.aclose()


async def _format_event_stream(
    first_chunk: Json | None, later_chunks: AsyncGenerator[Json, None], include_usage: bool
) -> AsyncGenerator[str, None]:
    """Yield the chunks as server-sent events. An error becomes an event too, since the status has been sent."""
    chunk = first_chunk
    try:
        while chunk:
            # In OpenAI's protocol, the usage comes in a chunk of its own, and only on request.
            usage = chunk.pop("usage", None)
            yield _format_event(chunk)
            if usage and include_usage:
                common_fields = {name: chunk[name] for name in ("id", "object", "created", "model")}
                yield _format_event(common_fields | {"choices": [], "usage": usage})
            chunk = await anext(later_chunks, None)
    except Exception as error:
        yield _format_event(_format_error(_to_api_error(error)))
    yield "data: [DONE]\n\n"


def _format_event(data: Json) -> str:
    return f"data: {json.dumps(data)}\n\n"


def _to_api_error(error: Exception) -> _ApiError:
    """Return the error to report for an exception. An unexpected one is logged, and its details are not revealed."""
    if isinstance(error, _ApiError):
        return error
    if isinstance(error, ValidationError):
        # A union gives one error for each of its types. The one with the longest location is the most specific.
        detail = max(error.errors(), key=lambda candidate: len(candidate["loc"]))
        # A location also names the types that were tried, such as `list[...]`, which mean nothing to the caller.
        param = ".".join(str(part) for part in detail["loc"] if "[" not in str(part))
        return _ApiError(400, f"{param or 'The request'} cannot be used: {detail['msg']}.", param=param or None)
    if isinstance(error, UserError):
        status = _STATUS_BY_ERROR_CLASS.get(type(error), 400)
        return _ApiError(status, str(error))
    log.error("A completion failed", exc_info=error)
    return _ApiError(500, "The answer failed. The server's log has the cause.")


def _format_error(error: _ApiError) -> Json:
    error_type = _OPENAI_ERROR_TYPE_BY_STATUS.get(error.status, "invalid_request_error")
    return {"error": {"message": str(error), "type": error_type, "param": error.param, "code": error.code}}
