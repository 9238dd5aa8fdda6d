"""The message box. The browser owns what is in it (see drafts.js), so the server only ever asks for a change."""

import json
import secrets
from pathlib import Path
from typing import Any

import gradio as gr

from vlmdemo.chat.history.draft import Attachment, Draft
from vlmdemo.chat.history.item import ItemKind
from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.media import TooManyPages, parse_pages
from vlmdemo.ui.parts.message_box.drafts import open_attachment
from vlmdemo.ui.server.urls import make_thumbnail_url
from vlmdemo.ui.visitor import Visitor
from vlmdemo.ui.widgets import Updates, add_listener, create_hidden_field, create_widget


class MessageBox:
    def __init__(self, kind: ItemKind, settings: Settings, name: str, placeholder: str) -> None:
        self._settings = settings
        self.textbox = gr.MultimodalTextbox(
            label="Message",
            show_label=False,
            placeholder=placeholder,
            file_count="multiple",
            max_lines=8,
            max_plain_text_length=10**9,  # or a long pasted prompt turns into a file
            autofocus=name == "message",
            elem_id=name,
            elem_classes=["message-box", f"of-{kind}"],
        )
        self.attachments = create_widget(
            Path(__file__).with_name("attachments.html"), {}, f"{name}-attachments", kind=kind
        )
        self.draft_requests = create_hidden_field()
        add_listener(self.textbox.change, None, self.textbox, js=f"box => Drafts.attach('{kind}', box.files)")
        add_listener(
            self.attachments.fill, None, self.textbox, self.textbox, js=f"box => Drafts.fillBox('{kind}', box.files)"
        )
        add_listener(
            self.draft_requests.change, None, self.draft_requests, js="request => Drafts.apply(JSON.parse(request))"
        )
        self.outputs = {self.textbox, self.attachments, self.draft_requests}

    def describe_attachments(self, visitor: Visitor, draft: Draft) -> Updates:
        """Tell the browser which files have pages, and give it their thumbnails, since it cannot draw a PDF or HEIC."""
        attachments = draft.attachments[: self._settings.max_attachments]
        return {self.attachments: {each.key: self._describe(visitor, each) for each in attachments}}

    def request_draft_change(self, item_id: str, action: str, **details: Any) -> Updates:
        """Ask the browser to change its draft for an item. `Drafts.apply` lists the actions."""
        return {
            self.draft_requests: json.dumps(details | {"item": item_id, "do": action, "nonce": secrets.token_hex(4)})
        }

    def draw_buttons(self, busy: bool) -> Updates:
        return {self.textbox: gr.update(submit_btn=not busy, stop_btn=busy)}

    def _describe(self, visitor: Visitor, attachment: Attachment) -> dict[str, Any]:
        if attachment.path is None:
            return {"is_missing": True}
        has_pages = visitor.has_several_pages(attachment.path, self._settings)
        try:
            try:
                first = open_attachment(attachment, visitor, self._settings)[0]
            except TooManyPages:
                first = visitor.open_file(attachment.path, self._settings, parse_pages("1"))[0]
        except UserError:
            return {"has_pages": has_pages}  # the tile view says what is wrong
        return {"has_pages": has_pages, "picture": make_thumbnail_url(first)}
