"""The message box, with the list of its attachments and the task buttons.

The browser owns what is in the box (see drafts.js). So the server never writes to it, and only asks for a change.
"""

import json
import secrets
from pathlib import Path
from typing import Any

import gradio as gr

from vlmdemo.chat.history.draft import Attachment, Draft
from vlmdemo.chat.history.item import ItemKind
from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.media import Clip, TooManyPages, parse_pages
from vlmdemo.ui.parts.camera.camera import create_camera
from vlmdemo.ui.parts.message_box.drafts import open_attachment
from vlmdemo.ui.server.urls import make_thumbnail_url
from vlmdemo.ui.visitor import Visitor
from vlmdemo.ui.widgets import Updates, add_listener, create_hidden_field, create_widget


def create_task_buttons(elem_id: str) -> gr.HTML:
    """Add the buttons that choose a task, such as pointing. Their value is the task, or "" for none."""
    return create_widget(Path(__file__).with_name("tasks.html"), "", elem_id)


class MessageBox:
    """The components in which a message is written. Creating it adds them to the page."""

    def __init__(self, kind: ItemKind, settings: Settings, elem_id: str, placeholder: str) -> None:
        """Add the box and its list of attachments to the page, and connect them to the browser's draft."""
        self._settings = settings
        self.textbox = gr.MultimodalTextbox(
            label="Message",
            show_label=False,
            placeholder=placeholder,
            file_count="multiple",
            max_lines=8,
            max_plain_text_length=10**9,  # or Gradio turns a long pasted prompt into a file
            autofocus=False,  # Gradio's would take the focus again whenever the box's text or files change.
            elem_id=elem_id,
            elem_classes=["message-box", f"of-{kind}"],
        )
        template = Path(__file__).with_name("attachments.html")
        self.attachments = create_widget(template, {}, f"{elem_id}-attachments", kind=kind)
        create_camera(kind, f"{elem_id}-camera")
        self.draft_requests = create_hidden_field()  # carries what `request_draft_change` asks of the browser
        self.outputs = {self.textbox, self.attachments, self.draft_requests}

        # These run in the browser alone. They copy the box's files into the draft, copy the draft into the box when
        # the script triggers `fill`, and apply the server's requests to the draft.
        textbox = self.textbox
        requests = self.draft_requests
        add_listener(textbox.change, None, textbox, js=f"box => Drafts.attach('{kind}', box.files)")
        add_listener(self.attachments.fill, None, textbox, textbox, js=f"box => Drafts.fillBox('{kind}', box.files)")
        add_listener(requests.change, None, requests, js="request => Drafts.apply(JSON.parse(request))")

    def request_draft_change(self, item_id: str, action: str, **details: Any) -> Updates:
        """Ask the browser to change its draft for an item. `requests` in drafts.js carries out these actions:

        - "sent" takes out the `text` and the attachments with these `keys`.
        - "return" puts the `draft` of an undone question in front of what is there.
        - "region" adds an `attachment`, or only its region if the file is attached already.
        - "whole" drops the region on one `page` of the attachment with this `key`.
        """
        # The nonce makes the field's value change even if the same request is made twice.
        request = details | {"item": item_id, "do": action, "nonce": secrets.token_hex(4)}
        return {self.draft_requests: json.dumps(request)}

    def draw_buttons(self, busy: bool) -> Updates:
        """Show Stop while an answer is under way, and Send otherwise."""
        return {self.textbox: gr.update(submit_btn=not busy, stop_btn=busy)}

    def draw_attachments(self, visitor: Visitor, draft: Draft) -> Updates:
        """Tell the browser which files have pages, and give it their thumbnails, since it cannot draw a PDF or HEIC."""
        attachments = draft.attachments[: self._settings.max_attachments]
        descriptions = {attachment.key: self._describe_attachment(visitor, attachment) for attachment in attachments}
        return {self.attachments: descriptions}

    def _describe_attachment(self, visitor: Visitor, attachment: Attachment) -> dict[str, Any]:
        if attachment.path is None:
            return {"is_missing": True}
        has_pages = visitor.has_several_pages(attachment.path, self._settings)
        try:
            try:
                media = open_attachment(attachment, visitor, self._settings)
            except TooManyPages:  # the first page can still serve as the thumbnail
                media = visitor.open_file(attachment.path, self._settings, parse_pages("1"))
        except UserError:
            return {"has_pages": has_pages}  # the tile view says what is wrong
        return {"has_pages": has_pages, "picture": make_thumbnail_url(media[0]), "is_clip": isinstance(media[0], Clip)}
