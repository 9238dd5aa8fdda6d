"""What the Chat and Compare tabs both do with a conversation."""

import secrets
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from html import escape
from typing import IO, Any

from vlmdemo.chat import saved
from vlmdemo.chat.conversation import Conversation
from vlmdemo.chat.history.draft import Attachment, Draft
from vlmdemo.chat.history.item import Item
from vlmdemo.chat.questions import with_text
from vlmdemo.core.errors import UserError
from vlmdemo.engine.checkpoints import resolve
from vlmdemo.engine.checks import check_task
from vlmdemo.families.request import Turn
from vlmdemo.media import MissingFile, cut, parse_region
from vlmdemo.ui.parts.controls.controls import options_of
from vlmdemo.ui.parts.message_box.drafts import locate_files, read_draft, record_draft
from vlmdemo.ui.parts.message_box.message_box import MessageBox
from vlmdemo.ui.parts.reply.answer_view import View, change_view
from vlmdemo.ui.parts.tabs.item_tab import Call, ItemTab, OutOfDate
from vlmdemo.ui.parts.transcript.examples import EXAMPLES, SMALL_BUDGET, example_cards
from vlmdemo.ui.parts.transcript.pacing import redraws
from vlmdemo.ui.parts.transcript.transcript import Transcript
from vlmdemo.ui.parts.viewers.viewers import key_of
from vlmdemo.ui.server.addresses import download
from vlmdemo.ui.widgets import Values, on, panel, widget

_SAVE_EVERY_S, _MOST_SHARE_SAVING = 10, 0.01  # while an answer streams
_FOLLOW_EVERY_S = 0.9  # between redraws of an answer that another page asked for
_PAGE_LEFT = "This answer was cut short, because its page was closed or lost its connection."
_SHOWN_FIELDS = 60  # characters


class ConversationTab(ItemTab):
    def add_conversation(self, names: tuple[str, str, str], welcome: str, placeholder: str) -> None:
        """Add the transcript, the tasks and the message box, whose ids are `names`."""
        self.transcript = widget("transcript", {}, names[0], examples=example_cards(), welcome=welcome, kind=self.kind)
        self.fields["task"] = self.task = widget("tasks", "", names[1])
        self.message = MessageBox(self.kind, self.settings, names[2], placeholder)
        self._fields_sign = panel("", f"{names[2]}-fields")

    def wire(self, *others: Any) -> list[Any]:
        """Listen to the conversation's events, and return those that change it. `others` are further outputs."""
        box, attachments, sign = self.message.box, self.message.attachments, self._fields_sign
        self.inputs |= set(self.fields.values())
        self.outputs |= {self.transcript, sign, *self.message.outputs, *self.fields.values(), *others}
        bare: dict[str, Any] = {"inputs": {self.address}}
        latest: dict[str, Any] = {"quiet": True, "trigger_mode": "always_last"}
        self.remember_controls()
        on(box.stop, None, js="() => window.vlmdemo.stopping()")
        self.listen(box.stop, self.stop, (), queue=False, **bare)
        self.listen(self.transcript.show, self.show_view, [self.transcript], **bare)
        self.listen(self.transcript.redraw, self.follow, quiet=True, **bare)
        self.listen(attachments.input, self.describe_attachments, [attachments], **latest, **bare)
        self.listen(self.fields["fields"].input, self._draw_fields_sign, [sign], **latest)
        self.listen(sign.pick, self._turn_off_fields)
        sending = self.listen(box.submit, self.send, inputs={*self.inputs, box})  # the box waits for its uploads
        on(sending.then, None, js=f"() => Drafts.endSending('{self.kind}')")
        return [
            sending,
            self.listen(self.transcript.act, self.act),
            self.listen(self.transcript.renew, self.start_new, starts_anew=True),
            self.listen(self.transcript.region, self.take_region),
        ]

    # What a tab may add to.

    def transcript_of(self, item: Item) -> Transcript:
        return Transcript(item, self.picker.allows)

    def beside(self, call: Call, busy: bool) -> Values:
        """Draw the rest of the tab, after a change to the conversation."""
        return {}

    def meanwhile(self, call: Call, ended: bool) -> Values:
        """Draw the rest of the tab, with each redraw of an answer."""
        return {}

    def use_own_settings(self, call: Call) -> None:
        """Make the next answers run with what this page shows, whatever another page has set."""
        conversation = call.item.conversation
        conversation.shared = options_of(call.controls, self.settings)
        conversation.visitor = call.visitor.id
        for column in conversation.columns:
            self.picker.check(column.model)

    def check(self, item: Item, question: Turn) -> None:
        """Refuse a task if no column can do it."""
        if len(refusals := self.refusals(item, question)) == len(item.conversation.columns):
            raise refusals[0]

    def write_saved(self, item: Item, file: IO[bytes]) -> None:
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

    # Drawing.

    def draw_item(self, call: Call) -> Values:
        item, busy = call.item, call.item.is_running
        link = download(
            self.kind + saved.SUFFIX, "application/zip", partial(self._write_latest, item.id, item.owner), item.id
        )
        transcript = self.transcript_of(item).update(busy=busy) | {"save": link}
        transcript["follow"] = busy and not call.view.is_answering
        rest = self.message.buttons(busy) | self.describe_attachments(call) | self._draw_fields_sign(call)
        return {self.transcript: transcript} | rest | self.beside(call, busy)

    def describe_attachments(self, call: Call) -> Values:
        return self.message.describe_attachments(call.visitor, call.view.draft)

    def follow(self, call: Call) -> Iterator[Values]:
        """Draw the whole conversation, and go on redrawing an answer that another page asked for until it ends."""
        item, transcript = call.item, self.transcript_of(call.item)
        revision, first_open = item.state.revision, item.conversation.first_open
        whole = self.catch_up(call)
        must_follow = whole[self.transcript].pop("follow")
        yield whole
        if not must_follow:
            return
        while item.is_running and item.state.revision == revision and call.is_in_view:
            yield {self.transcript: transcript.update(range(first_open, len(item.conversation)), busy=True)}
            time.sleep(_FOLLOW_EVERY_S)
        yield self.catch_up(call)

    def show_view(self, call: Call) -> Iterator[Values]:
        item, turn, token = call.item, int(call.data.turn), call.data.token
        exchange, transcript = item.conversation.exchange(turn, int(call.data.column)), self.transcript_of(item)
        if token is not None and exchange.request:
            self.picker.check(exchange.request.model)
        wanted = View(str(call.data.view), token, bool(call.data.relative))
        for _ in change_view(exchange, wanted, self.engine, call.visitor.id):
            if call.view.is_answering:  # two streams that draw one transcript would overwrite each other
                call.view.redrawn_turns.add(turn)
                yield {}
            else:
                yield {self.transcript: transcript.update([turn], item.is_running)}

    # The draft.

    def read_event(self, call: Call) -> None:
        copy = call.address.draft
        if copy and copy.version > call.view.draft.version:
            call.view.draft = locate_files(copy, call.item, self.uploads, call.page.username)
            call.item.ever_attached.update(call.view.draft.paths)

    def take_region(self, call: Call) -> Values:
        """Add the region that was chosen in a viewer to the message being written."""
        visitor, attachments = call.visitor, call.view.draft.attachments
        known = [*call.item.conversation.media, *visitor.opened(), *(visitor.tiles.inputs if visitor.tiles else ())]
        alike = [media for media in known if key_of(media) == call.data.key and not isinstance(media, MissingFile)]
        if not alike:
            raise UserError("That picture is no longer here. Attach it again.")
        keys = {attachment.path: attachment.key for attachment in attachments}
        media = next((media for media in alike if media.path in keys), alike[0])
        attachment = Attachment.of(media.path, [cut(media, parse_region(call.data.box, call.data.span))])
        attachment.key = keys.get(media.path, attachment.key)
        return self.message.request(call.item.id, "region", attachment=attachment.model_dump())

    # Changing the conversation.

    def stop(self, call: Call) -> None:
        call.item.stop_asked = True

    def send(self, call: Call) -> Iterator[Values]:
        item, copy = call.item, call.address.draft
        draft = locate_files(copy, item, self.uploads, call.page.username) if copy else Draft()
        receipt = Draft(id=draft.id, version=draft.version, was_sent=True)

        def change() -> Values:
            self._ask(call, draft, call.controls["task"])
            record_draft(item, receipt, copy.absorbed if copy else {})
            call.view.draft = receipt
            keys = [attachment.key for attachment in draft.attachments]
            return self.message.request(item.id, "sent", text=draft.text, keys=keys) | self._set_task(call, "")

        if call.view.draft == receipt:  # Enter was pressed twice
            yield {}
        else:
            yield from self._answer_after(call, change)

    def act(self, call: Call) -> Iterator[Values]:
        """Do what a button in the transcript says. Its `at` is the number of a turn, a column or an example."""
        action, at = call.data.do, int(call.data.at)

        def change() -> Values:
            conversation = call.item.conversation
            if action == "example":
                return self._ask_example(call, at)
            self._check_shown(call)
            if action == "edit":
                question = with_text(conversation.exchange(at).question, str(call.data.text), self.settings)
                _check_files(conversation.questions[: at + 1])
                conversation.edit(at, question)
                return {}
            _check_files(conversation.questions)
            if action == "retry":
                conversation.retry()
            else:
                self._reopen(conversation, action, at, call.data.text)
            return {}

        if action == "undo":
            yield self._undo(call)
        else:
            yield from self._answer_after(call, change)

    def start_new(self, call: Call) -> Values:
        """Start a conversation with the same settings. The draft stays with the one that it was written in."""
        of_example, before = call.item.state.example_budget or (None, None)
        self.move_to_new_item(call)
        if of_example and of_example == call.controls["budget"]:
            self.set_controls(call, {"budget": before})
        return self.show(call, push=True)

    def _undo(self, call: Call) -> Values:
        item, returned = call.item, Values()
        with self.changing(call):
            self._check_shown(call)
            question = item.conversation.undo()
            if question:
                # It is stored at once, since the reply that puts it into the box may never arrive.
                draft = Draft.of(question)
                draft.id, draft.version = secrets.token_hex(8), round(time.time() * 1000)
                item.keep_draft(draft)
                returned = self.message.request(item.id, "return", draft=draft.model_dump())
                returned |= self._set_task(call, question.task or "")
            item.record_change(call.page.id)
            item.updated = time.time()
        return self.catch_up(call) | returned

    def _check_shown(self, call: Call) -> None:
        """Refuse a button that was pressed on anything but the present conversation, as a second click is."""
        if call.data.revision != call.item.state.revision:
            raise OutOfDate(self.kind)

    def _reopen(self, conversation: Conversation, action: str, column: int, region: str) -> None:
        """Go on with the last answer of a column, on the model that gave it."""
        request = conversation.exchange(len(conversation) - 1, column).request
        if request is None:
            raise UserError("That question has not been asked yet.")
        self.picker.check(request.model)
        if action == "closer":
            conversation.look_closer(column, parse_region(region))
        elif action == "continue":
            conversation.continue_answer(column)
        else:
            conversation.resample(column)

    def _ask(self, call: Call, draft: Draft, task: str) -> None:
        _check_files(call.item.conversation.questions)
        question = read_draft(draft, task, call.visitor, self.settings)
        self.check(call.item, question)
        call.item.conversation.ask(question)

    def _ask_example(self, call: Call, number: int) -> Values:
        conversation, example = call.item.conversation, EXAMPLES[number]
        self._ask(call, example.draft, example.task)
        if example.needs != "closer":
            return {}
        # The control shows the example's budget, and gets its own back with the next chat.
        call.item.state.example_budget = str(SMALL_BUDGET), call.controls["budget"]
        shared = replace(conversation.shared, budget=SMALL_BUDGET)
        changed = self.set_controls(call, {"budget": str(SMALL_BUDGET)})
        conversation.shared = shared
        turn = len(conversation) - 1
        asked = conversation.exchange(turn)
        request = conversation.request(0, turn, asked.question)
        asked.request = replace(request, options=replace(request.options, closer=True))
        return changed

    def _set_task(self, call: Call, task: str) -> Values:
        """Change the task, as part of a change that is stored as a whole."""
        call.view.controls = call.view.controls | {"task": task}
        call.item.state.controls = call.item.state.controls | {"task": task}
        return {self.task: task}

    def _answer_after(self, call: Call, change: Callable[[], Values]) -> Iterator[Values]:
        """Change the conversation, and then answer what is open."""
        item = call.item
        with self.changing(call):
            self.use_own_settings(call)  # first, since a bad setting must leave the conversation as it is
            conversation, since, last = item.conversation, item.state.revision, len(item.conversation) - 1
            changed = change()
            with conversation.answering(lambda: "" if item.stop_asked else _PAGE_LEFT), _mark_answering(call):
                item.record_change(call.page.id)
                self.history.save(item)
                transcript = self.transcript_of(item)
                turns = call.view.redrawn_turns = _find_turns_to_redraw(conversation, last)
                first = {self.transcript: transcript.update(turns, True, since)} | self.message.buttons(True)
                yield first | self.addressed(call) | self.beside(call, True) | changed
                with closing(self._stream_answers(item)) as steps:
                    for _ in steps:
                        redrawn = {self.transcript: transcript.update(turns.copy(), True, since)}
                        yield redrawn | self.meanwhile(call, ended=False)
        last_redraw = {self.transcript: transcript.update(turns, False, since)} | self.message.buttons(False)
        yield last_redraw | self.meanwhile(call, ended=True)

    def _stream_answers(self, item: Item) -> Generator[None, None, None]:
        """Yield whenever the answers are worth a redraw, and store them now and then."""
        due = time.monotonic() + _SAVE_EVERY_S
        with closing(item.conversation.stream(self.engine)) as steps:
            for _ in redraws(steps, self.engine.device.has_spare_core, lambda: item.stop_asked):
                yield
                began = time.monotonic()
                if began > due:
                    self.history.save(item)
                    due = began + max(_SAVE_EVERY_S, (time.monotonic() - began) / _MOST_SHARE_SAVING)

    def _write_latest(self, id: str, owner: str, file: IO[bytes]) -> None:
        """Write the saved file of an item, which may have left the memory since its link was made."""
        item = self.history.get(id, owner)
        if item is None:
            raise LookupError(id)
        self.write_saved(item, file)

    def _draw_fields_sign(self, call: Call) -> Values:
        """Say beside the box that answers will be tables, since the setting itself is folded away."""
        fields = " ".join((call.view.controls["fields"] or "").split())
        if not fields:
            return {self._fields_sign: ""}
        is_schema = fields.startswith("{")
        named = "those of your schema" if is_schema else fields[:_SHOWN_FIELDS] + "…" * (len(fields) > _SHOWN_FIELDS)
        button = '<button type="button" class="link" data-pick="off">Turn off</button>'
        return {self._fields_sign: f'<p class="hint fields-sign">Answers come as fields: {escape(named)}. {button}</p>'}

    def _turn_off_fields(self, call: Call) -> Values:
        return self.set_controls(call, {"fields": ""}) | self._draw_fields_sign(call)


@contextmanager
def _mark_answering(call: Call) -> Iterator[None]:
    call.item.is_running = call.view.is_answering = True
    try:
        yield
    finally:
        call.view.is_answering = False


def _find_turns_to_redraw(conversation: Conversation, last_before: int) -> set[int]:
    """Return the open turns, and the one that was last if it offered to go on and no longer can."""
    turns = set(range(conversation.first_open, len(conversation)))
    is_still_there = 0 <= last_before < len(conversation)
    if is_still_there and any(
        thread[last_before].answer.finish != "stop" or thread[last_before].error for thread in conversation.threads
    ):
        turns.add(last_before)
    return turns


def _check_files(questions: list[Turn]) -> None:
    """Refuse to go on from messages whose files the model could no longer be given."""
    for question in questions:
        for media in question.media:
            if isinstance(media, MissingFile):
                raise UserError(
                    f"{media.path.name} is missing from the history's folder, so this conversation cannot go on. "
                    "Undo the message that holds it, or start a new one."
                )
