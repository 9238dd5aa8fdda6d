"""The Compare tab's components and what each event does."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from html import escape
from typing import Any

import gradio as gr

from vlmdemo.compare.saved import Saved
from vlmdemo.compare.votes import Votes
from vlmdemo.engine.engine import Engine
from vlmdemo.errors import UserError
from vlmdemo.settings import Settings
from vlmdemo.ui.answering import show
from vlmdemo.ui.columns import editor
from vlmdemo.ui.comparison import COUNTS, Comparison
from vlmdemo.ui.controls import option_field, shared_options, shown
from vlmdemo.ui.examples import EXAMPLES, example_cards
from vlmdemo.ui.leaderboard import leaderboard
from vlmdemo.ui.menu import Menu
from vlmdemo.ui.message_box import MessageBox
from vlmdemo.ui.saving import save_link
from vlmdemo.ui.session import Session
from vlmdemo.ui.side_by_side import side_by_side
from vlmdemo.ui.thread import Entry, Thread
from vlmdemo.ui.widgets import Values, on, panel, warn, widget

_BUSY = "Wait for the answers to end, or stop them first."


class CompareTab:
    def __init__(self, tab: gr.Tab, session: gr.State, engine: Engine, menu: Menu, settings: Settings) -> None:
        self._session, self._engine, self._menu, self._settings = session, engine, menu, settings
        self._votes = Votes(settings)
        self._editor = panel("", "compare-columns")
        self._view = widget("comparison", {"examples": example_cards()})
        self._task = widget("tasks", "", "compare-task")
        self._message = MessageBox(session, settings, "compare-message", "Ask every column, or drop or paste a file")
        self._box = self._message.box
        with gr.Accordion("Settings for all columns", open=False), gr.Row():
            self._system = gr.Textbox(label="System prompt", lines=2, placeholder="None")
            self._length = option_field("max_new_tokens")
        with gr.Accordion("Leaderboard", open=False) as board:
            self._board = panel("", "leaderboard")

        given = {session, self._box, self._message.pages, self._task, self._system, self._length}
        self.outputs = {self._editor, self._view, self._board, self._message.sent, *given} - {session}
        many = {"trigger_mode": "multiple"}
        on(tab.select, self.enter, session, self.outputs)
        on(board.expand, lambda: leaderboard(self._votes), None, self._board)
        on(self._box.stop, self.stop, session, queue=False)
        on(self._box.stop, None, js="() => window.vlmdemo.stopping()")
        on(self._box.submit, self.send, given, self.outputs, **many)
        on(self._view.act, self.act, given, self.outputs, **many)
        on(self._view.show, self.show, session, self._view, **many)
        for event in (self._editor.pick, self._view.pick):
            on(event, self.pick, session, self.outputs, **many)

    def _state(self, session: Session) -> Comparison:
        session.seen = time.monotonic()
        return session.tabs.setdefault("comparison", Comparison(self._menu.pair))

    def enter(self, session: Session) -> Values:
        return {self._view: gr.skip()} if self._state(session).busy.locked() else self._drawn(session)

    def adopt(self, session: Session, saved: Saved, threads: list[list[Entry]]) -> Values:
        if self._state(session).busy.locked():
            raise UserError(_BUSY)
        if len(threads) not in COUNTS:
            raise UserError(f"This comparison has {len(threads)} column; it needs two to four.")
        comparison = session.tabs["comparison"] = Comparison(saved.columns)
        comparison.shared, comparison.threads = saved.shared, list(map(Thread, threads))
        length = saved.shared.max_new_tokens and min(saved.shared.max_new_tokens, self._settings.max_answer_tokens)
        return self._drawn(session) | {self._system: saved.shared.system, self._length: shown(length)}

    def stop(self, session: Session) -> None:
        self._state(session).stop_asked = True

    def show(self, session: Session, event: gr.EventData) -> Iterator[Any]:
        comparison = self._state(session)
        with suppress(UserError, IndexError):  # the answer has just been taken back
            entry = comparison.threads[int(event.column)].entry(int(event.at))
            for _ in () if comparison.order else show(entry, self._engine, str(event.view), event.token):
                yield gr.skip() if comparison.busy.locked() else self._drawn(session)[self._view]

    def pick(self, session: Session, event: gr.EventData) -> Values:
        comparison, name, value, more = self._state(session), str(event.name), event.value, {}
        if not comparison.busy.acquire(timeout=1):
            return self._refuse(_BUSY)
        try:
            if name == "blind":
                comparison.blind = bool(value)
            elif name.startswith("diff"):
                comparison.pair[name == "diff 1"] = int(value) % len(comparison.columns)
            elif name == "vote" and value == "reveal":
                comparison.reveal("No vote was recorded.")
            elif name == "vote":
                winner = None if value in ("tie", "all_bad") else int(value)
                comparison.vote(self._votes, value if winner is None else "better", winner)
                more = {self._board: leaderboard(self._votes)}
            else:
                comparison.edit(name, value)
        except UserError as error:
            warn(error)
        finally:
            comparison.busy.release()
        return self._drawn(session) | more

    def send(self, values: Values) -> Iterator[Values]:
        session, draft = values[self._session], self._message.draft(values)

        def change(comparison: Comparison) -> Values:
            question = session.question(draft, values[self._task], self._settings)
            comparison.ask(question, self._engine.device.kind)
            return self._message.accept(draft) | {self._task: ""}

        yield from self._apply(values, change, asks=True)

    def act(self, values: Values, event: gr.EventData) -> Iterator[Values]:
        def change(comparison: Comparison) -> Values:
            if event.do == "undo":
                undone = comparison.undo()
                draft = self._message.draft(values).with_undone(undone)
                return self._message.update(False, draft) | {self._task: undone.task or ""}
            if event.do == "example":
                question = values[self._session].question(EXAMPLES[int(event.at)].draft, None, self._settings)
                comparison.ask(question, self._engine.device.kind)
            elif event.do == "retry":
                comparison.retry()
            elif event.do == "continue":
                comparison.thread(int(event.at)).continue_answer(comparison.shared.max_new_tokens)
            elif event.do == "resample":
                comparison.thread(int(event.at)).resample(comparison.shared.max_new_tokens)
            else:
                comparison.clear()
            return {}

        yield from self._apply(values, change, asks=event.do in ("example", "retry", "continue", "resample"))

    def _apply(self, values: Values, change: Callable[[Comparison], Values], asks: bool) -> Iterator[Values]:
        """Change the conversation, and then answer what is open if that is called for."""
        session = values[self._session]
        comparison = self._state(session)
        if not comparison.busy.acquire(timeout=1):  # a column's last edit may be just ahead of this
            yield self._refuse(_BUSY)
            return
        try:
            try:
                for column in comparison.columns if asks else ():
                    self._menu.check(column.model)
                comparison.shared = shared_options(values[self._system], values[self._length], self._settings)
                changed = change(comparison)
            except UserError as error:
                yield self._refuse(str(error))
                return
            comparison.stop_asked = False
            yield self._drawn(session, asks) | self._message.update(asks) | changed
            if not asks:
                return
            with closing(comparison.run(self._engine, session.id)) as steps:
                for _ in steps:
                    yield {self._view: side_by_side(comparison, busy=True)}
        finally:
            comparison.busy.release()
        yield self._drawn(session) | self._message.update(busy=False)

    def _drawn(self, session: Session, busy: bool = False) -> Values:
        comparison = self._state(session)
        begun, secret = bool(comparison.questions), bool(comparison.order)
        hidden = secret or (comparison.blind and not begun)
        columns = editor(comparison.columns, self._menu.offers(session), COUNTS, busy, lettered=not hidden)
        if secret:  # cards above the answers would seem to name them
            names = "; ".join(sorted(column.title for column in comparison.columns))
            columns = f'<p class="hint">In this round, in a secret order: {escape(names)}.</p>'
        note = "The columns are shuffled, and stay nameless until you vote."
        if self._settings.keep_prompts:
            note += " <b>With a vote, this server stores the conversation and its files.</b>"
        if begun and comparison.blind != secret and not comparison.result:
            note = "This applies from the next conversation."
        switch = f'<input type="checkbox" data-pick="blind"{" checked" * comparison.blind}{" disabled" * busy}>'
        blind = f'<p class="blind"><label>{switch} Blind</label> <span class="hint">{note}</span></p>'
        link = save_link("comparison", session, lambda visitor: self._state(visitor).saved())
        return {self._editor: columns + blind, self._view: side_by_side(comparison, busy) | {"save": link}}

    def _refuse(self, message: str) -> Values:
        warn(message)
        return {self._box: gr.skip()}
