"""The message box. Only the browser knows what has been typed since an event left it, so only it rewrites the box."""

import json
import secrets
from typing import Any, NamedTuple

import gradio as gr

from vlmdemo.conversation import Turn
from vlmdemo.ui.widgets import on


class Draft(NamedTuple):
    text: str
    files: list[str]

    @classmethod
    def of(cls, value: dict[str, Any] | None) -> "Draft":
        return cls((value or {}).get("text") or "", (value or {}).get("files") or [])

    def with_undone(self, question: Turn) -> "Draft":
        """An undone question goes back in the box, ahead of anything typed since."""
        files = dict.fromkeys([*(str(item.path) for item in question.media), *self.files])
        return Draft("\n".join(filter(None, [question.text, self.text])), list(files))


class MessageBox:
    def __init__(self, name: str = "message", placeholder: str = "Ask, or drop or paste a file") -> None:
        self._name = name
        self.box = gr.MultimodalTextbox(
            label="Message",
            show_label=False,
            placeholder=placeholder,
            file_count="multiple",
            max_lines=8,
            max_plain_text_length=10**7,  # or a long pasted prompt turns into a file
            autofocus=name == "message",
            elem_id=name,
            elem_classes="message-box",
        )
        # The box changes with every key. The browser boils that down to its files, and only then calls the server.
        self.attached = gr.Textbox(visible="hidden")
        on(self.box.change, None, self.box, self.attached, js=f"box => window.vlmdemo.drafted(box, '{name}')")
        self.sent = gr.Textbox(visible="hidden")
        on(self.sent.change, None, [self.box, self.sent], self.box, js="(box, sent) => window.vlmdemo.less(box, sent)")

    def accept(self, draft: Draft) -> dict[Any, Any]:
        """The update that takes what was sent out of the box."""
        sent = {"text": draft.text, "files": len(draft.files), "name": self._name, "once": secrets.token_hex(4)}
        return {self.sent: json.dumps(sent)}

    def update(self, busy: bool, draft: Draft | None = None) -> dict[Any, Any]:
        content = {} if draft is None else {"value": draft._asdict()}
        return {self.box: gr.update(submit_btn=not busy, stop_btn=busy) | content}
