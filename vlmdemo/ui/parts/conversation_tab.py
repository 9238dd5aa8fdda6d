"""What the Chat and Compare tabs both do with a conversation."""

import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any
from weakref import WeakKeyDictionary

import gradio as gr

from vlmdemo.chat import saved
from vlmdemo.chat.questions import make_question, with_text
from vlmdemo.checkpoints import resolve
from vlmdemo.engine.checks import check_task
from vlmdemo.errors import UserError
from vlmdemo.history.item import Item
from vlmdemo.media import Media, Pages, cut, parse_region
from vlmdemo.request import Turn
from vlmdemo.settings import Settings
from vlmdemo.ui.parts.answer_view import View, change_view
from vlmdemo.ui.parts.controls import options_of
from vlmdemo.ui.parts.draft import Draft
from vlmdemo.ui.parts.examples import EXAMPLES, SMALL_BUDGET, Example, example_cards
from vlmdemo.ui.parts.item_tab import Call, ItemTab
from vlmdemo.ui.parts.message_box import MessageBox
from vlmdemo.ui.parts.pacing import redraws
from vlmdemo.ui.parts.transcript import Transcript
from vlmdemo.ui.parts.viewers import key_of
from vlmdemo.ui.parts.widgets import Values, on, warn, widget
from vlmdemo.ui.server.addresses import download

BUSY = "Wait for the answer to end, or stop it first."
_SAVE_EVERY_S, _MOST_SHARE_SAVING = 10, 0.01  # while an answer streams
_STOP_WAIT_S = 20

_also_redrawn = WeakKeyDictionary[Item, set[int]]()  # earlier turns that a running answer's redraws take along
_last_sent = WeakKeyDictionary[Item, object]()  # the message box as it was when its message was taken


class ConversationTab(ItemTab):
    def add_conversation(self, names: tuple[str, str, str], welcome: str, placeholder: str) -> None:
        """`names` are the ids of the transcript, the tasks and the message box."""
        self.transcript = widget("transcript", {}, names[0], examples=example_cards(), welcome=welcome, kind=self.kind)
        self.task = widget("tasks", "", names[1])
        self.message = MessageBox(self.address, self.settings, names[2], placeholder)
        self.fields |= {"task": self.task, "pages": self.message.pages}

    def wire(self, *others: Any) -> list[Any]:
        """`others` are the tab's further outputs. Returns the events that change the conversation."""
        box, message = self.message.box, self.message
        in_box = {self.address, box, message.sent}
        self.inputs |= {*in_box, *self.fields.values()}
        self.outputs |= {self.transcript, *message.outputs, *self.fields.values(), *others}
        self.remember_controls()
        self.listen(box.blur, lambda call: None, (), quiet=True, inputs=in_box)
        on(box.stop, None, js="() => window.vlmdemo.stopping()")
        self.listen(box.stop, self.stop, (), inputs={self.address}, queue=False)
        self.listen(self.transcript.show, self.show_view, [self.transcript], inputs={self.address})
        self.listen(self.transcript.redraw, self.redraw, [self.transcript], quiet=True, inputs={self.address})
        attached = message.attached.change, self.attached, [message.pages, message.previews]
        self.listen(*attached, quiet=True, inputs=in_box, trigger_mode="always_last")
        changes = (box.submit, self.send), (self.transcript.act, self.act), (self.transcript.region, self.take_region)
        return [self.listen(*change) for change in changes]

    # What a tab may add to.

    def transcript_of(self, item: Item) -> Transcript:
        return Transcript(item, self.picker.allows)

    def beside(self, call: Call, busy: bool) -> Values:
        """The rest of the tab, after a change to the conversation."""
        return {}

    def meanwhile(self, call: Call, ended: bool) -> Values:
        """The rest of the tab, with each redraw of an answer."""
        return {}

    def check(self, item: Item, question: Turn) -> None:
        """A task is refused if no column can do it."""
        if len(refusals := self.refusals(item, question)) == len(item.conversation.columns):
            raise refusals[0]

    def write_saved(self, item: Item, file: IO[bytes]) -> None:
        if item.deleted:
            raise LookupError(item.id)
        saved.write(item.conversation, file)

    def refusals(self, item: Item, question: Turn) -> list[UserError]:
        if not question.task:
            return []
        found = []
        for column in item.conversation.columns:
            try:
                check_task(resolve(column.model), (*item.conversation.questions, question))
            except UserError as error:
                found.append(error)
        return found

    # Events.

    def remember(self, item: Item, values: Values) -> None:
        super().remember(item, values)
        # An event that left the browser before the box was cleared may arrive after the message was sent.
        if self.message.box in values and self.message.content(values) != _last_sent.get(item):
            box = values[self.message.box] or {}
            item.state["draft"], item.files = box.get("text") or "", list(map(Path, box.get("files") or []))

    def show(self, call: Call, push: bool = False, untouched: bool = False) -> Values:
        item = call.item
        _last_sent.pop(item, None)
        item.stop_asked = True  # an answer that an earlier page left running
        if item.busy.acquire(timeout=_STOP_WAIT_S):
            item.busy.release()
        shown = super().show(call, push, untouched) | self.redraw(call) | self.beside(call, busy=False)
        draft = Draft.of(item)
        return shown if untouched and not draft.text else shown | self.message.holding(call.visitor, draft)

    def redraw(self, call: Call) -> Values:
        link = download(self.kind + saved.SUFFIX, "application/zip", partial(self.write_saved, call.item), call.item.id)
        return {self.transcript: self.transcript_of(call.item).update(busy=call.item in _also_redrawn) | {"save": link}}

    def attached(self, call: Call) -> Values:
        (draft := Draft.of(call.item)).store(call.item)  # a region goes with its file
        return self.message.attachments(call.visitor, draft)

    def take_region(self, call: Call) -> Values:
        """Into the message being written."""
        draft, visitor = Draft.of(call.item), call.visitor
        known = [*call.item.conversation.media, *visitor.opened(), *(visitor.tiles.inputs if visitor.tiles else ())]
        alike = [media for media in known if key_of(media) == call.data.key]
        if not alike:
            raise UserError("That picture is no longer here. Attach it again.")
        attached = [media for media in alike if media.path in draft.files]
        region = cut((attached or alike)[0], parse_region(call.data.box, call.data.span))
        (draft := draft.with_region(region, bool(attached))).store(call.item)
        self.history.save_controls(call.item)
        busy = call.item.busy.locked()
        return self.message.holding(visitor, draft, busy) | self.beside(call, busy)

    def stop(self, call: Call) -> None:
        call.item.stop_asked = True

    def show_view(self, call: Call) -> Iterator[Values]:
        item, turn, token = call.item, int(call.data.turn), call.data.token
        exchange, transcript = item.conversation.exchange(turn, int(call.data.column)), self.transcript_of(item)
        if token is not None and exchange.request:
            self.picker.check(exchange.request.model)
        wanted = View(str(call.data.view), token, bool(call.data.relative))
        for _ in change_view(exchange, wanted, self.engine, call.visitor.id):
            if (riding := _also_redrawn.get(item)) is not None:
                riding.add(turn)
            yield {self.transcript: transcript.update([turn]) if riding is None else gr.skip()}

    def send(self, call: Call) -> Iterator[Values]:
        def change() -> Values:
            draft = Draft.of(call.item)
            self._ask(call, draft)
            _last_sent[call.item] = self.message.content(call.values)
            Draft("", []).store(call.item)
            return self.message.accept(draft) | {self.task: ""}

        yield from self._apply(call, change)

    def act(self, call: Call) -> Iterator[Values]:
        """A button in the transcript. `at` is the number of a turn, a column or an example."""
        item, action, at = call.item, call.data.do, int(call.data.at)
        conversation = item.conversation

        def change() -> Values:
            if action == "undo":
                (draft := Draft.of(item).with_undone(conversation.undo())).store(item)
                return self.message.holding(call.visitor, draft) | {self.task: draft.task}
            if action == "example":
                return self._ask_example(call, EXAMPLES[at])
            if action == "retry":
                conversation.retry()
            elif action == "edit":
                conversation.edit(at, with_text(conversation.exchange(at).question, str(call.data.text), self.settings))
            elif request := conversation.exchange(len(conversation) - 1, at).request:
                self.picker.check(request.model)
                if action == "closer":
                    conversation.look_closer(at, parse_region(call.data.text))
                elif action == "continue":
                    conversation.continue_answer(at)
                else:
                    conversation.resample(at)
            return {}

        if action == "new":
            draft, call.item = Draft.of(item), self.new_item(call.visitor, like=item)
            draft.store(call.item)
            Draft("", []).store(item)
            self.history.save_controls(item)
            of_example, before = item.state.get("example_budget", (None, None))
            unchanged = of_example and of_example == item.state["budget"]
            restored = self.set_controls(call.item, {"budget": before}) if unchanged else {}
            yield restored | self.addressed(call, push=True) | self.redraw(call) | self.beside(call, busy=False)
        elif action != "example" and call.data.revision != item.revision:
            warn(f"This {self.kind} has changed since this page showed it, so nothing was done. It is up to date now.")
            yield self.redraw(call) | self.beside(call, item.busy.locked())
        else:
            yield from self._apply(call, change, asks=action != "undo")

    def question_of(self, call: Call, draft: Draft) -> Turn:
        def open_file(path: Path, settings: Settings, pages: Pages) -> list[Media]:
            try:
                return draft.media(path, call.visitor, settings)
            except UserError as error:
                way = f"To send without it, remove attachment {draft.files.index(path) + 1} of {len(draft.files)}."
                raise UserError(f"{error} {way}") from error

        return make_question(draft.text, draft.files, self.settings, draft.pages, draft.task, open_file)

    def _ask(self, call: Call, draft: Draft) -> None:
        self.check(call.item, question := self.question_of(call, draft))
        call.item.conversation.ask(question)

    def _ask_example(self, call: Call, example: Example) -> Values:
        item, conversation = call.item, call.item.conversation
        self._ask(call, example.draft)
        if example.needs != "closer":
            return {}
        # The control shows the example's budget, and gets its own back with the next chat.
        item.state["example_budget"] = str(SMALL_BUDGET), item.state["budget"]
        conversation.shared = replace(conversation.shared, budget=SMALL_BUDGET)
        asked = conversation.exchange(turn := len(conversation) - 1)
        request = conversation.request(0, turn, asked.question)
        asked.request = replace(request, options=replace(request.options, closer=True))
        return self.set_controls(item, {"budget": str(SMALL_BUDGET)})

    def _apply(self, call: Call, change: Callable[[], Values], asks: bool = True) -> Iterator[Values]:
        """Change the conversation, and then answer what is open if that is called for."""
        item, conversation = call.item, call.item.conversation
        if not item.busy.acquire(timeout=1):  # a column's last edit may be just ahead of this
            raise UserError(BUSY)
        try:
            if asks:  # first, since a bad setting must leave the conversation as it is
                conversation.shared, conversation.visitor = options_of(item.state, self.settings), call.visitor.id
                for column in conversation.columns:
                    self.picker.check(column.model)
            since, last, transcript = item.revision, len(conversation) - 1, self.transcript_of(item)
            changed = change()
            item.stop_asked = False
            self.changed(item)
            turns = set(range(conversation.first_open if asks else last - 1, len(conversation)))
            last_stays = asks and 0 <= last < len(conversation)
            if last_stays and any(thread[last].answer.finish != "stop" for thread in conversation.threads):
                turns.add(last)  # which offered to go on, and no longer can
            first = {self.transcript: transcript.update(turns, asks, since)} | self.message.buttons(asks)
            yield first | self.addressed(call) | self.beside(call, asks) | changed
            if not asks:
                return
            _also_redrawn[item] = turns
            try:
                with closing(self._answer(item)) as steps:
                    for _ in steps:
                        redrawn = {self.transcript: transcript.update(turns.copy(), True, since)}
                        yield redrawn | self.meanwhile(call, ended=False)
            finally:
                del _also_redrawn[item]
                self.save(item)
        finally:
            item.busy.release()
        last_redraw = {self.transcript: transcript.update(turns, False, since)} | self.message.buttons(False)
        yield last_redraw | self.meanwhile(call, ended=True)

    def _answer(self, item: Item) -> Generator[None, None, None]:
        due = time.monotonic() + _SAVE_EVERY_S
        with closing(item.conversation.run(self.engine)) as steps:
            for _ in redraws(steps, self.engine.device.has_spare_core, lambda: item.stop_asked):
                yield
                if (began := time.monotonic()) > due:
                    self.save(item)
                    due = began + max(_SAVE_EVERY_S, (time.monotonic() - began) / _MOST_SHARE_SAVING)
