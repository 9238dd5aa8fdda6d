"""The chat's components and what each event does."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from html import escape
from typing import Any

import gradio as gr

from vlmdemo.answer import Started
from vlmdemo.conversation import Request, Turn
from vlmdemo.engine.local import Engine
from vlmdemo.errors import UserError
from vlmdemo.settings import Settings
from vlmdemo.ui.answering import answer_last
from vlmdemo.ui.controls import AnswerControls
from vlmdemo.ui.examples import EXAMPLES, example_cards
from vlmdemo.ui.menu import Menu
from vlmdemo.ui.session import Exchange, Session
from vlmdemo.ui.tiles_panel import EMPTY, tiles_panel
from vlmdemo.ui.transcript import transcript
from vlmdemo.ui.widgets import on, widget

Values = dict[Any, Any]  # by component
# What an action does to the conversation. It returns the message box's new content, or None to leave it.
Change = Callable[[Session], dict[str, Any] | None]


class ChatTab:
    def __init__(self, page: gr.Blocks, engine: Engine, menu: Menu, settings: Settings) -> None:
        self.engine, self.menu, self.settings = engine, menu, settings
        self.session = gr.State(Session(menu.default))
        with gr.Row(elem_id="toolbar"):
            self.selector = widget("selector", menu.view(Session(menu.default), settings.four_bit))
            self.four_bit = gr.Checkbox(settings.four_bit, label="4-bit", container=False, elem_id="four-bit")
        with gr.Row(elem_id="workspace"):
            chat = gr.Column(scale=3, min_width=340)
            with gr.Column(scale=2, min_width=320, elem_id="seeing"):
                gr.HTML("<h2>What the model sees</h2>", js_on_load=None, apply_default_css=False)
                budget = widget("budget", "auto")
                self.tiles = gr.HTML(EMPTY, js_on_load=None, apply_default_css=False, elem_id="tiles")
        with chat:
            self.transcript = widget("transcript", {"examples": example_cards()})
            self.box = gr.MultimodalTextbox(
                label="Message",
                show_label=False,
                placeholder="Ask, or drop or paste a file",
                file_count="multiple",
                max_lines=8,
                max_plain_text_length=10**7,  # or a long pasted prompt turns into a file
                autofocus=True,
                elem_id="message",
            )
            self.controls = AnswerControls(budget)
        self._wire(page)

    def _wire(self, page: gr.Blocks) -> None:
        everything = {self.session, self.box, self.four_bit, *self.controls.components}
        redrawn = {self.transcript, self.box, self.selector, self.tiles}
        on(self.box.submit, self.send, everything, redrawn, trigger_mode="multiple")
        on(self.transcript.act, self.act, everything, redrawn, trigger_mode="multiple")
        on(self.box.stop, self.stop, self.session, queue=False)
        on(self.box.stop, None, js="() => window.vlmdemo.stopping()")

        # The box changes with every key. The browser boils that down to its files, and only then calls the server.
        attached = gr.Textbox(visible="hidden")
        on(self.box.change, None, self.box, attached, js="box => (box?.files ?? []).map(file => file.path).join()")
        shown = {self.session, self.box, self.controls.budget}
        for event in (attached.change, self.controls.budget.set):
            on(event, self.draw, shown, self.tiles, trigger_mode="always_last")

        chosen = {*shown, self.four_bit}
        on(self.selector.choose, self.choose, chosen, {self.selector, self.tiles}, trigger_mode="always_last")
        for event in (page.load, self.selector.refresh, self.four_bit.change):
            on(event, self.refresh, chosen, self.selector, trigger_mode="always_last")

    def draw(self, values: Values) -> str:
        files, budget = _draft(values[self.box])["files"], values[self.controls.budget]
        return tiles_panel(values[self.session], files, budget, self.settings, self.engine.device.kind)

    def refresh(self, values: Values) -> dict[str, Any]:
        return self.menu.view(values[self.session], values[self.four_bit])

    def choose(self, values: Values, event: gr.EventData) -> Values:
        problem = ""
        try:
            self.menu.choose(values[self.session], str(event.model))
        except UserError as error:
            problem = str(error)
        reply = {"request": event.request, "problem": problem}
        return {self.selector: self.refresh(values) | {"reply": reply}, self.tiles: self.draw(values)}

    def stop(self, session: Session) -> None:
        session.stop_asked = True

    def send(self, values: Values) -> Iterator[Values]:
        draft = _draft(values[self.box])

        def change(session: Session) -> dict[str, Any]:
            session.exchanges.append(self._exchange(session, draft["text"], draft["files"]))
            return _draft(None)

        yield from self._apply(values, change, answer=True)

    def act(self, values: Values, event: gr.EventData) -> Iterator[Values]:
        """A button in the transcript. `at` is the number of an exchange, or of an example."""
        action, at = event.do, int(event.at)

        def change(session: Session) -> dict[str, Any] | None:
            exchanges = session.exchanges
            if action == "example":
                exchanges.append(self._exchange(session, EXAMPLES[at].prompt, EXAMPLES[at].paths))
            elif action == "clear":
                exchanges.clear()
            elif not 0 <= at < len(exchanges):
                raise UserError("That message is no longer in the conversation. Reload the page.")
            elif action == "undo":
                return _returned(exchanges.pop().question, _draft(values[self.box]))
            else:
                question = exchanges[at].question
                exchanges[at:] = [
                    Exchange(_checked(replace(question, text=event.text)) if action == "edit" else question)
                ]
            return None

        yield from self._apply(values, change, answer=action not in ("clear", "undo"))

    def _exchange(self, session: Session, text: str, files: list[str]) -> Exchange:
        media = tuple(item for file in files for item in session.open(file, self.settings))
        return Exchange(_checked(Turn("user", text, media)))

    def _apply(self, values: Values, change: Change, answer: bool) -> Iterator[Values]:
        session: Session = values[self.session]
        if not session.busy.acquire(blocking=False):
            yield self._refuse("Wait for the answer to end, or stop it first.")
            return
        try:
            try:
                options = self.controls.options(values) if answer else None
                draft = change(session)
            except UserError as error:
                yield self._refuse(str(error))
                return
            session.stop_asked = False
            box = _buttons(busy=answer) | ({} if draft is None else {"value": draft})
            tiles = self.draw(values if draft is None else values | {self.box: draft})
            yield {self.transcript: transcript(session, answer), self.box: box, self.tiles: tiles}
            if options is None:
                return
            request = Request(session.model, session.turns(), options, values[self.four_bit])
            with closing(answer_last(session, self.engine, request)) as events:
                for event in events:
                    update = {self.transcript: transcript(session, busy=True)}
                    yield update | ({self.selector: self.refresh(values)} if isinstance(event, Started) else {})
        finally:
            session.busy.release()
        yield {self.transcript: transcript(session, busy=False), self.box: _buttons(busy=False)}

    def _refuse(self, message: str) -> Values:
        gr.Warning(escape(message), title="Not sent", duration=12)
        return {self.box: gr.skip()}


def _draft(box: dict[str, Any] | None) -> dict[str, Any]:
    return {"text": (box or {}).get("text") or "", "files": (box or {}).get("files") or []}


def _checked(question: Turn) -> Turn:
    if not question.text.strip() and not question.media:
        raise UserError("Type a message or attach a file first.")
    return replace(question, text=question.text.strip())


def _returned(question: Turn, draft: dict[str, Any]) -> dict[str, Any]:
    """An undone question goes back in the box, ahead of anything typed since."""
    files = dict.fromkeys([*(str(item.path) for item in question.media), *draft["files"]])
    return {"text": "\n".join(filter(None, [question.text, draft["text"]])), "files": list(files)}


def _buttons(busy: bool) -> dict[str, Any]:
    return gr.update(submit_btn=not busy, stop_btn=busy)
