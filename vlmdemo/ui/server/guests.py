"""Marks the work that is done for a guest, so that its errors carry no advice for the owner.

`model_picker.py` says who is a guest, and `core/owner_advice.py` what is left out.
"""

from typing import Any

import gradio as gr
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from vlmdemo.core.owner_advice import wording_for
from vlmdemo.core.settings import Settings
from vlmdemo.ui.model_picker import is_guest


class WordedForSender:
    """Middleware that words the errors of each HTTP request for its sender."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._settings = settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(raw=scope.get("headers", []))
        with wording_for(guest=is_guest(headers, self._settings)):
            await self._app(scope, receive, send)


def word_events_for_sender(blocks: gr.Blocks, settings: Settings) -> None:
    """Do the same for Gradio's events, which its queue runs outside the request that sent them."""
    original_process_api = blocks.process_api

    async def process_api_for_sender(*arguments: Any, **options: Any) -> Any:
        headers = getattr(options.get("request"), "headers", {})
        with wording_for(guest=is_guest(headers, settings)):
            return await original_process_api(*arguments, **options)

    blocks.process_api = process_api_for_sender  # type: ignore[method-assign]
