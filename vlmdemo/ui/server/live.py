"""Live mode's route, which answers a question about one frame of the camera and keeps nothing of it.

It is plain HTTP and not a Gradio event, because Gradio would keep the frame as an upload and queue the next ones. The
response is lines of JSON: any number with "progress", and then a `FrameAnswer` or one with "error". Hanging up ends the
model's work. The browser's half is parts/camera/live.js, which uses the field names that are declared here.
"""

import asyncio
import json
import logging
import threading
from collections.abc import AsyncIterator, Callable, Generator, Mapping
from contextlib import closing
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypedDict

from pydantic import Base64Bytes, BaseModel, Field
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import PlainTextResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from vlmdemo.chat.column import Column
from vlmdemo.chat.exchange import Exchange
from vlmdemo.core.errors import UserError, first_line
from vlmdemo.core.options import Options
from vlmdemo.core.settings import Settings
from vlmdemo.engine.answer import Progress
from vlmdemo.engine.checkpoints import resolve
from vlmdemo.engine.defaults import is_thinking_model
from vlmdemo.engine.job import check_message, check_options
from vlmdemo.families.request import TASKS, Request, Turn
from vlmdemo.media import open_media
from vlmdemo.ui.parts.camera.camera import explain_no_live_mode
from vlmdemo.ui.parts.controls.controls import make_control_values, read_options
from vlmdemo.ui.parts.tabs.address import TabAddress
from vlmdemo.ui.services import Services
from vlmdemo.views.mark_layers import build_mark_layers
from vlmdemo.views.scene import Scene, build_scene
from vlmdemo.views.tile_layers import build_tile_layers

_MAX_BODY_BYTES = 16_000_000
_JPEG_SIGNATURE = b"\xff\xd8\xff"
# On Auto, answers are short, since the next frame waits for them.
_PLAIN_ANSWER_TOKENS = 64
_TASK_ANSWER_TOKENS = 512  # A bounding box takes about 35 tokens.

log = logging.getLogger(__name__)

_Line = Mapping[str, Any]


class Frame(BaseModel):
    """The body of the request."""

    address: TabAddress  # The Chat tab's, with the model and the controls that it shows.
    page: str = Field(max_length=64)
    question: str
    jpeg: Base64Bytes


class FrameAnswer(TypedDict):
    """The last line of the response."""

    text: str  # It is plain text, and neither HTML nor Markdown.
    note: str  # What is missing from the answer, if anything.
    scene: Scene  # It names no picture, since the browser has the frame.


class Live:
    """The handler of Live mode's frames. Add `route` to the server."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._settings = services.settings
        # The visitor and the page of each frame that is being answered. Only the event loop adds to it.
        self._busy_pages: set[tuple[str, str]] = set()
        self.route = Route("/live", self._handle_request, methods=["POST"])

    async def _handle_request(self, http_request: HttpRequest) -> Response:
        if not await http_request.app.is_authenticated(http_request):
            return PlainTextResponse("Log in first.", status_code=401)
        body = bytearray()
        try:
            async for chunk in http_request.stream():
                body += chunk
                if len(body) > _MAX_BODY_BYTES:
                    return PlainTextResponse("That frame is too large for Live mode.", status_code=413)
            frame = Frame.model_validate_json(body)
        except (ValueError, ClientDisconnect, UserError):
            return PlainTextResponse("That is not a frame from the page.", status_code=400)

        username = await http_request.app.get_current_user(http_request)
        visitor = self._services.visitors.get(frame.address.token, username)
        if visitor.id != frame.address.visitor:
            return PlainTextResponse("That page is another login's. Reload it.", status_code=401)
        try:
            request = await run_in_threadpool(self._build_request, frame, visitor.id, http_request.headers)
        except UserError as error:
            return PlainTextResponse(str(error), status_code=400)

        page_key = (visitor.id, frame.page)
        if page_key in self._busy_pages:
            return PlainTextResponse("This page's last frame is still being answered.", status_code=409)
        self._busy_pages.add(page_key)
        return _LinesResponse(self._answer(request, frame.jpeg), on_end=partial(self._busy_pages.discard, page_key))

    def _build_request(self, frame: Frame, visitor_id: str, headers: Mapping[str, str]) -> Request:
        """Check a frame, and return its request, which still lacks the picture."""
        address = frame.address
        picker = self._services.picker
        with picker.use_menu_for(headers):
            model = address.model or picker.default_model
            picker.check_allowed(model)
        if reason := explain_no_live_mode(model, self._services.engine.device):
            raise UserError(reason)
        if not frame.jpeg.startswith(_JPEG_SIGNATURE):
            raise UserError("A frame must be a JPEG picture.")
        check_message(frame.question, file_count=1, settings=self._settings)
        self._check_controls(address.controls)

        task = str(address.controls.get("task") or "") or None
        question = Turn.from_user(frame.question.strip(), task=task)
        column = address.columns[0].with_model(model) if address.columns else Column(model)
        column = replace(column, four_bit=bool(address.controls.get("four_bit")))
        request = column.make_request([question], read_options(address.controls, self._settings), visitor_id)
        check_options(request.options, self._settings)
        return replace(request, is_transient=True)

    def _check_controls(self, controls: Mapping[str, Any]) -> None:
        """Refuse values that the page's controls cannot hold. In an event, Gradio's components see to that."""
        if controls.get("task") not in (None, "", *TASKS):
            raise UserError(f"There is no task {controls['task']!r}.")
        for name, usual_value in make_control_values(Options(), self._settings).items():
            value = controls.get(name, usual_value)
            if value is not None and isinstance(value, str) != isinstance(usual_value, str):
                raise UserError(f"The setting {name} cannot be {value!r}.")

    def _answer(self, request: Request, jpeg: bytes) -> Generator[_Line, None, _Line]:
        """Yield a line of progress for each of the engine's events, and return the last line."""
        # The decoders run in worker processes, which read files. Only this user can read the folder.
        with TemporaryDirectory(prefix="vlmdemo-live-") as folder:
            path = Path(folder) / "frame.jpg"
            path.write_bytes(jpeg)
            question = request.turns[0].with_media(open_media(path, self._settings))
            length = request.options.max_new_tokens or _choose_length(request, self._settings)
            request = replace(request, turns=(question,), options=replace(request.options, max_new_tokens=length))
            exchange = Exchange(question, request=request)
            with closing(exchange.run(self._services.engine.answer(request))) as events:
                for event in events:
                    yield {"progress": event.message if isinstance(event, Progress) else "Answering"}
        return {"error": exchange.error} if exchange.error else _describe_answer(exchange)


def _choose_length(request: Request, settings: Settings) -> int | None:
    """Return the answer length for Auto, or None for the usual one where a short answer would be of no use."""
    options = request.options
    checkpoint = resolve(request.model)
    reasons_first = is_thinking_model(checkpoint) or checkpoint.family.grounding.is_reasoning_requested(options.system)
    if reasons_first or options.fields:
        return None
    length = _PLAIN_ANSWER_TOKENS if request.turns[0].task in (None, "describe") else _TASK_ANSWER_TOKENS
    return min(length, settings.max_answer_tokens)


def _describe_answer(exchange: Exchange) -> FrameAnswer:
    """Return an answer's text, with the scene of its tiles and marks."""
    result = exchange.grounding_result
    (visual,) = exchange.visuals
    layers = [*build_tile_layers(visual.layout), *build_mark_layers(result.marks, 0)]
    notes = [result.note]
    if exchange.answer.finish == "length":
        notes.append("Cut short. Answer settings has the length.")
    return FrameAnswer(text=result.prose.strip(), note=" ".join(filter(None, notes)), scene=build_scene(visual, layers))


class _LinesResponse(StreamingResponse):
    """Streams a generator's lines and then its result, and closes it at its next yield if the browser hangs up.

    The generator gets a thread of its own, since it may wait long for the device, and the server's threads are few.
    `on_end` is called once it has ended, before the browser can know that.
    """

    def __init__(self, lines: Generator[_Line, None, _Line], on_end: Callable[[], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._queue = asyncio.Queue[_Line | None]()
        self._has_ended = threading.Event()
        headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
        super().__init__(self._encode_lines(), media_type="application/x-ndjson", headers=headers)
        context = copy_context()  # It says whether errors are worded for a guest.
        threading.Thread(target=context.run, args=(self._run, lines, on_end), daemon=True).start()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._has_ended.set()

    async def _encode_lines(self) -> AsyncIterator[str]:
        while (line := await self._queue.get()) is not None:
            yield json.dumps(line) + "\n"

    def _run(self, lines: Generator[_Line, None, _Line], on_end: Callable[[], None]) -> None:
        last_line: _Line | None = None
        try:
            with closing(lines):
                while not self._has_ended.is_set():
                    self._send(next(lines))
        except StopIteration as end:
            last_line = end.value
        except UserError as error:
            last_line = {"error": str(error)}
        except Exception as error:
            log.exception("A frame of Live mode failed")
            last_line = {"error": f"The answer failed ({first_line(error)})."}
        finally:
            on_end()
        self._send(last_line)
        self._send(None)

    def _send(self, line: _Line | None) -> None:
        """Hand a line to the event loop. None ends the response."""
        self._loop.call_soon_threadsafe(self._queue.put_nowait, line)
