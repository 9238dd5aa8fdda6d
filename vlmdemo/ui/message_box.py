"""The message box. Only the browser knows what has been typed since an event left it, so only it rewrites the box."""

import json
import secrets
from typing import Any

import gradio as gr

from vlmdemo.settings import Settings
from vlmdemo.ui.draft import Draft
from vlmdemo.ui.session import Session
from vlmdemo.ui.widgets import Values, on


class MessageBox:
    def __init__(self, session: gr.State, settings: Settings, name: str, placeholder: str) -> None:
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
            label="Pages", placeholder="All, or such as 1-3,7", max_lines=1, visible=False, elem_classes="page-range"
        )
        # The box changes with every key. The browser boils that down to its files, and only then calls the server.
        self.attached = gr.Textbox(visible="hidden")
        on(self.box.change, None, self.box, self.attached, js=f"box => window.vlmdemo.drafted(box, '{name}')")
        self.sent = gr.Textbox(visible="hidden")
        on(self.sent.change, None, [self.box, self.sent], self.box, js="(box, sent) => window.vlmdemo.less(box, sent)")
        on(self.attached.change, self._offer_pages, [session, self.box], self.pages, trigger_mode="always_last")

    def draft(self, values: Values) -> Draft:
        return Draft.of(values.get(self.box), values.get(self.pages))

    def _offer_pages(self, session: Session, box: dict[str, Any] | None) -> Any:
        files = Draft.of(box).files[: self._settings.max_attachments]
        paged = any(session.has_pages(file, self._settings) for file in files)
        return gr.update(visible=True) if paged else gr.update(visible=False, value="")

    def accept(self, draft: Draft) -> Values:
        """The update that takes what was sent out of the box."""
        sent = {"text": draft.text, "files": len(draft.files), "name": self._name, "once": secrets.token_hex(4)}
        return {self.sent: json.dumps(sent)}

    def update(self, busy: bool, draft: Draft | None = None) -> Values:
        buttons = gr.update(submit_btn=not busy, stop_btn=busy)
        return (
            {self.box: buttons}
            if draft is None
            else {self.box: buttons | {"value": draft.box}, self.pages: draft.pages}
        )
