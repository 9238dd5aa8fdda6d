"""The message box. Only the browser knows what has been typed since an event left it, so only it clears the box."""

import json
import secrets
from pathlib import Path
from typing import Any

import gradio as gr

from vlmdemo.errors import UserError
from vlmdemo.media import TooManyPages, parse_pages
from vlmdemo.settings import Settings
from vlmdemo.ui.parts.draft import Draft
from vlmdemo.ui.parts.visitor import Visitor
from vlmdemo.ui.parts.widgets import Values, hidden, on
from vlmdemo.ui.server.addresses import thumbnail


class MessageBox:
    def __init__(self, address: gr.Textbox, settings: Settings, name: str, placeholder: str) -> None:
        self._name, self._settings = name, settings
        self.box = gr.MultimodalTextbox(
            label="Message",
            show_label=False,
            placeholder=placeholder,
            file_count="multiple",
            max_lines=8,
            max_plain_text_length=10**9,  # or a long pasted prompt turns into a file
            autofocus=name == "message",
            elem_id=name,
            elem_classes="message-box",
        )
        self.pages = gr.Textbox(
            "",
            label="Pages",
            placeholder="All, or such as 1-3,7",
            max_lines=1,
            visible="hidden",
            elem_classes="page-range",
        )
        # The box changes with every key. The browser boils that down to its files, and only then calls the server.
        self.attached, self.sent, self.previews = hidden(), hidden(), hidden(f"{name}-previews")
        on(
            self.box.change,
            None,
            [self.box, address],
            self.attached,
            js=f"(...given) => window.vlmdemo.drafted('{name}', ...given)",
        )
        on(self.sent.change, None, [self.box, self.sent], self.box, js="(box, sent) => window.vlmdemo.less(box, sent)")
        on(self.previews.change, None, js=f"() => window.vlmdemo.preview('{name}')")
        self.outputs = {self.box, self.pages, self.sent, self.previews}

    def attachments(self, visitor: Visitor, draft: Draft, with_range: bool = False) -> Values:
        """Their thumbnails, since a browser cannot draw a PDF or a HEIC, and the Pages field if one has pages."""
        files = draft.files[: self._settings.max_attachments]
        pages: dict[str, Any] = {"visible": "hidden", "value": ""}
        cut = {part.name for part in draft.parts}
        if any(visitor.has_pages(file, self._settings) for file in files if file.name not in cut):
            pages = {"visible": True, "value": draft.pages} if with_range else {"visible": True}
        previews = [self._preview(visitor, draft, file) for file in files]
        return {self.pages: gr.update(**pages), self.previews: json.dumps(previews)}

    def content(self, values: Values) -> object:
        """Equal for two events only if the box held the same, and no message was taken out of it between them."""
        box = values[self.box] or {}
        return values.get(self.sent), box.get("text"), box.get("files")

    def accept(self, draft: Draft) -> Values:
        """The update that takes what was sent out of the box."""
        sent = {"text": draft.text, "files": len(draft.files), "name": self._name, "nonce": secrets.token_hex(4)}
        return {self.sent: json.dumps(sent)}

    def buttons(self, busy: bool) -> Values:
        return {self.box: gr.update(submit_btn=not busy, stop_btn=busy)}

    def holding(self, visitor: Visitor, draft: Draft, busy: bool = False) -> Values:
        box = gr.update(value=draft.box, submit_btn=not busy, stop_btn=busy)
        return {self.box: box} | self.attachments(visitor, draft, with_range=True)

    def _preview(self, visitor: Visitor, draft: Draft, file: Path) -> tuple[str, str | None]:
        try:
            if regions := draft.regions(file, visitor, self._settings):
                return f"Part of {file.name}", thumbnail(regions[0])
            return file.name, thumbnail(visitor.open(file, self._settings)[0])
        except TooManyPages:
            return file.name, thumbnail(visitor.open(file, self._settings, parse_pages("1"))[0])
        except UserError:
            return file.name, None  # the tile view says why
