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
from vlmdemo.chat.questions import replace_question_text
from vlmdemo.core.errors import UserError
from vlmdemo.engine.checkpoints import resolve
from vlmdemo.engine.job import check_task
from vlmdemo.families.request import Turn
from vlmdemo.media import MissingFile, cut_region, parse_region
from vlmdemo.ui.parts.controls.controls import read_options
from vlmdemo.ui.parts.message_box.drafts import build_question, locate_files, record_draft
from vlmdemo.ui.parts.message_box.message_box import MessageBox
from vlmdemo.ui.parts.panel.panel import create_panel
from vlmdemo.ui.parts.reply.answer_view import AnswerView, change_view
from vlmdemo.ui.parts.tabs.conversation_display import ConversationIds
from vlmdemo.ui.parts.tabs.event import OutOfDate, TabEvent
from vlmdemo.ui.parts.tabs.item_tab import ItemTab
from vlmdemo.ui.parts.transcript.examples import EXAMPLES, SMALL_BUDGET, render_example_cards
from vlmdemo.ui.parts.transcript.pacing import pace_redraws
from vlmdemo.ui.parts.transcript.transcript import Transcript
from vlmdemo.ui.parts.viewers.viewers import make_media_key
from vlmdemo.ui.server.urls import make_download_url
from vlmdemo.ui.widgets import UI, Updates, add_listener, create_widget

_SAVE_EVERY_S, _MOST_SHARE_SAVING = 10, 0.01  # while an answer streams
_FOLLOW_EVERY_S = 0.9  # between redraws of an answer that another page asked for
_PAGE_LEFT = "This answer was cut short, because its page was closed or lost its connection."
_SHOWN_FIELDS = 60  # characters


class ConversationTab(ItemTab):
    def add_conversation(self, names: ConversationIds, welcome: str, placeholder: str) -> None:
        """Add the transcript, the tasks and the message box, whose ids are `names`."""
        self.transcript = create_widget(
            UI / "parts/transcript/transcript.html",
            {},
            names[0],
            examples=render_example_cards(),
            welcome=welcome,
            kind=self.kind,
        )
        self.control_components["task"] = self.task_buttons = create_widget(
            UI / "parts/message_box/tasks.html", "", names[1]
        )
        self.message_box = MessageBox(self.kind, self.settings, names[2], placeholder)
        self._fields_sign = create_panel("", f"{names[2]}-fields")

    def listen_to_conversation(self, *others: Any) -> list[Any]:
        """Listen to the conversation's events, and return those that change it. `others` are further outputs."""
        box, attachments, sign = self.message_box.textbox, self.message_box.attachments, self._fields_sign
        self.inputs |= set(self.control_components.values())
        self.outputs |= {self.transcript, sign, *self.message_box.outputs, *self.control_components.values(), *others}
        bare: dict[str, Any] = {"inputs": {self.address}}
        latest: dict[str, Any] = {"ignore_if_lost": True, "trigger_mode": "always_last"}
        self.store_controls_on_input()
        add_listener(box.stop, None, js="() => window.vlmdemo.stopping()")
        self.listen(box.stop, self.stop, (), queue=False, **bare)
        self.listen(self.transcript.show, self.show_view, [self.transcript], **bare)
        self.listen(self.transcript.redraw, self.follow, ignore_if_lost=True, **bare)
        self.listen(attachments.input, self.describe_attachments, [attachments], **latest, **bare)
        self.listen(self.control_components["fields"].input, self._draw_fields_sign, [sign], **latest)
        self.listen(sign.pick, self._turn_off_fields)
        sending = self.listen(box.submit, self.send, inputs={*self.inputs, box})  # the box waits for its uploads
        add_listener(sending.then, None, js=f"() => Drafts.endSending('{self.kind}')")
        return [
            sending,
            self.listen(self.transcript.act, self.handle_action),
            self.listen(self.transcript.renew, self.start_new, starts_new_item=True),
            self.listen(self.transcript.region, self.take_region),
        ]

    # What a tab may add to.

    def create_transcript(self, item: Item) -> Transcript:
        return Transcript(item, self.picker.is_allowed)

    def draw_after_change(self, event: TabEvent, busy: bool) -> Updates:
        """Draw the rest of the tab, after a change to the conversation."""
        return {}

    def draw_during_answer(self, event: TabEvent, has_ended: bool) -> Updates:
        """Draw the rest of the tab, with each redraw of an answer."""
        return {}

    def apply_page_settings(self, event: TabEvent) -> None:
        """Make the next answers run with what this page shows, whatever another page has set."""
        conversation = event.item.conversation
        conversation.shared = read_options(event.controls, self.settings)
        conversation.visitor = event.visitor.id
        for column in conversation.columns:
            self.picker.check_allowed(column.model)

    def admit_question(self, item: Item, question: Turn) -> None:
        """Refuse a task if no column can do it."""
        if len(refusals := self.collect_task_errors(item, question)) == len(item.conversation.columns):
            raise refusals[0]

    def write_saved_file(self, item: Item, file: IO[bytes]) -> None:
        saved.write(item.conversation, file)

    def collect_task_errors(self, item: Item, question: Turn) -> list[UserError]:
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

    def draw_item(self, event: TabEvent) -> Updates:
        item, busy = event.item, event.item.is_running
        link = make_download_url(
            self.kind + saved.SUFFIX, "application/zip", partial(self._write_latest, item.id, item.owner), item.id
        )
        transcript = self.create_transcript(item).build_update(busy=busy) | {"save": link}
        transcript["follow"] = busy and not event.view.is_answering
        rest = self.message_box.draw_buttons(busy) | self.describe_attachments(event) | self._draw_fields_sign(event)
        return {self.transcript: transcript} | rest | self.draw_after_change(event, busy)

    def describe_attachments(self, event: TabEvent) -> Updates:
        return self.message_box.describe_attachments(event.visitor, event.view.draft)

    def follow(self, event: TabEvent) -> Iterator[Updates]:
        """Draw the whole conversation, and go on redrawing an answer that another page asked for until it ends."""
        item, transcript = event.item, self.create_transcript(event.item)
        revision, first_open = item.state.revision, item.conversation.first_unanswered_turn
        whole = self.catch_up(event)
        must_follow = whole[self.transcript].pop("follow")
        yield whole
        if not must_follow:
            return
        while item.is_running and item.state.revision == revision and event.is_item_shown:
            yield {self.transcript: transcript.build_update(range(first_open, len(item.conversation)), busy=True)}
            time.sleep(_FOLLOW_EVERY_S)
        yield self.catch_up(event)

    def show_view(self, event: TabEvent) -> Iterator[Updates]:
        item, turn, token = event.item, int(event.data.turn), event.data.token
        exchange, transcript = (
            item.conversation.get_exchange(turn, int(event.data.column)),
            self.create_transcript(item),
        )
        if token is not None and exchange.request:
            self.picker.check_allowed(exchange.request.model)
        wanted = AnswerView(str(event.data.view), token, bool(event.data.relative))
        for _ in change_view(exchange, wanted, self.engine, event.visitor.id):
            if event.view.is_answering:  # two streams that draw one transcript would overwrite each other
                event.view.redrawn_turns.add(turn)
                yield {}
            else:
                yield {self.transcript: transcript.build_update([turn], item.is_running)}

    # The draft.

    def sync_view(self, event: TabEvent) -> None:
        copy = event.address.draft
        if copy and copy.version > event.view.draft.version:
            event.view.draft = locate_files(copy, event.item, self.uploads, event.page.username)
            event.item.ever_attached.update(event.view.draft.paths)

    def take_region(self, event: TabEvent) -> Updates:
        """Add the region that was chosen in a viewer to the message being written."""
        visitor, attachments = event.visitor, event.view.draft.attachments
        known = [
            *event.item.conversation.media,
            *visitor.list_opened_media(),
            *(visitor.tiles_choices.inputs if visitor.tiles_choices else ()),
        ]
        alike = [
            media for media in known if make_media_key(media) == event.data.key and not isinstance(media, MissingFile)
        ]
        if not alike:
            raise UserError("That picture is no longer here. Attach it again.")
        keys = {attachment.path: attachment.key for attachment in attachments}
        media = next((media for media in alike if media.path in keys), alike[0])
        attachment = Attachment.from_path(
            media.path, [cut_region(media, parse_region(event.data.box, event.data.span))]
        )
        attachment.key = keys.get(media.path, attachment.key)
        return self.message_box.request_draft_change(event.item.id, "region", attachment=attachment.model_dump())

    # Changing the conversation.

    def stop(self, event: TabEvent) -> None:
        event.item.stop_requested = True

    def send(self, event: TabEvent) -> Iterator[Updates]:
        item, copy = event.item, event.address.draft
        draft = locate_files(copy, item, self.uploads, event.page.username) if copy else Draft()
        receipt = Draft(id=draft.id, version=draft.version, was_sent=True)

        def change() -> Updates:
            self._ask(event, draft, event.controls["task"])
            record_draft(item, receipt, copy.absorbed if copy else {})
            event.view.draft = receipt
            keys = [attachment.key for attachment in draft.attachments]
            return self.message_box.request_draft_change(item.id, "sent", text=draft.text, keys=keys) | self._set_task(
                event, ""
            )

        if event.view.draft == receipt:  # Enter was pressed twice
            yield {}
        else:
            yield from self._answer_after(event, change)

    def handle_action(self, event: TabEvent) -> Iterator[Updates]:
        """Do what a button in the transcript says. Its `at` is the number of a turn, a column or an example."""
        action, at = event.data.do, int(event.data.at)

        def change() -> Updates:
            conversation = event.item.conversation
            if action == "example":
                return self._ask_example(event, at)
            self._check_shown(event)
            if action == "edit":
                question = replace_question_text(
                    conversation.get_exchange(at).question, str(event.data.text), self.settings
                )
                _check_files(conversation.questions[: at + 1])
                conversation.edit(at, question)
                return {}
            _check_files(conversation.questions)
            if action == "retry":
                conversation.retry()
            else:
                self._reopen(conversation, action, at, event.data.text)
            return {}

        if action == "undo":
            yield self._undo(event)
        else:
            yield from self._answer_after(event, change)

    def start_new(self, event: TabEvent) -> Updates:
        """Start a conversation with the same settings. The draft stays with the one that it was written in."""
        of_example, before = event.item.state.example_budget or (None, None)
        self.move_to_new_item(event)
        if of_example and of_example == event.controls["budget"]:
            self.set_controls(event, {"budget": before})
        return self.show_item(event, push_history=True)

    def _undo(self, event: TabEvent) -> Updates:
        item, returned = event.item, Updates()
        with self.lock_for_change(event):
            self._check_shown(event)
            question = item.conversation.undo()
            if question:
                # It is stored at once, since the reply that puts it into the box may never arrive.
                draft = Draft.from_question(question)
                draft.id, draft.version = secrets.token_hex(8), round(time.time() * 1000)
                item.keep_draft(draft)
                returned = self.message_box.request_draft_change(item.id, "return", draft=draft.model_dump())
                returned |= self._set_task(event, question.task or "")
            item.record_change(event.page.id)
            item.updated = time.time()
        return self.catch_up(event) | returned

    def _check_shown(self, event: TabEvent) -> None:
        """Refuse a button that was pressed on anything but the present conversation, as a second click is."""
        if event.data.revision != event.item.state.revision:
            raise OutOfDate(self.kind)

    def _reopen(self, conversation: Conversation, action: str, column: int, region: str) -> None:
        """Go on with the last answer of a column, on the model that gave it."""
        request = conversation.get_exchange(len(conversation) - 1, column).request
        if request is None:
            raise UserError("That question has not been asked yet.")
        self.picker.check_allowed(request.model)
        if action == "closer":
            conversation.look_closer(column, parse_region(region))
        elif action == "continue":
            conversation.continue_answer(column)
        else:
            conversation.resample(column)

    def _ask(self, event: TabEvent, draft: Draft, task: str) -> None:
        _check_files(event.item.conversation.questions)
        question = build_question(draft, task, event.visitor, self.settings)
        self.admit_question(event.item, question)
        event.item.conversation.ask(question)

    def _ask_example(self, event: TabEvent, number: int) -> Updates:
        conversation, example = event.item.conversation, EXAMPLES[number]
        self._ask(event, example.draft, example.task)
        if example.needs != "closer":
            return {}
        # The control shows the example's budget, and gets its own back with the next chat.
        event.item.state.example_budget = str(SMALL_BUDGET), event.controls["budget"]
        shared = replace(conversation.shared, budget=SMALL_BUDGET)
        changed = self.set_controls(event, {"budget": str(SMALL_BUDGET)})
        conversation.shared = shared
        turn = len(conversation) - 1
        asked = conversation.get_exchange(turn)
        request = conversation.build_request(0, turn, asked.question)
        asked.request = replace(request, options=replace(request.options, closer=True))
        return changed

    def _set_task(self, event: TabEvent, task: str) -> Updates:
        """Change the task, as part of a change that is stored as a whole."""
        event.view.controls = event.view.controls | {"task": task}
        event.item.state.controls = event.item.state.controls | {"task": task}
        return {self.task_buttons: task}

    def _answer_after(self, event: TabEvent, change: Callable[[], Updates]) -> Iterator[Updates]:
        """Change the conversation, and then answer what is open."""
        item = event.item
        with self.lock_for_change(event):
            self.apply_page_settings(event)  # first, since a bad setting must leave the conversation as it is
            conversation, since, last = item.conversation, item.state.revision, len(item.conversation) - 1
            changed = change()
            with (
                conversation.finish_answers_on_exit(lambda: "" if item.stop_requested else _PAGE_LEFT),
                _mark_answering(event),
            ):
                item.record_change(event.page.id)
                self.history.save(item)
                transcript = self.create_transcript(item)
                turns = event.view.redrawn_turns = _find_turns_to_redraw(conversation, last)
                first = {self.transcript: transcript.build_update(turns, True, since)} | self.message_box.draw_buttons(
                    True
                )
                yield first | self.draw_address(event) | self.draw_after_change(event, True) | changed
                with closing(self._stream_answers(item)) as steps:
                    for _ in steps:
                        redrawn = {self.transcript: transcript.build_update(turns.copy(), True, since)}
                        yield redrawn | self.draw_during_answer(event, has_ended=False)
        last_redraw = {self.transcript: transcript.build_update(turns, False, since)} | self.message_box.draw_buttons(
            False
        )
        yield last_redraw | self.draw_during_answer(event, has_ended=True)

    def _stream_answers(self, item: Item) -> Generator[None, None, None]:
        """Yield whenever the answers are worth a redraw, and store them now and then."""
        due = time.monotonic() + _SAVE_EVERY_S
        with closing(item.conversation.stream(self.engine)) as steps:
            for _ in pace_redraws(steps, self.engine.device.has_spare_core, lambda: item.stop_requested):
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
        self.write_saved_file(item, file)

    def _draw_fields_sign(self, event: TabEvent) -> Updates:
        """Say beside the box that answers will be tables, since the setting itself is folded away."""
        fields = " ".join((event.view.controls["fields"] or "").split())
        if not fields:
            return {self._fields_sign: ""}
        is_schema = fields.startswith("{")
        named = "those of your schema" if is_schema else fields[:_SHOWN_FIELDS] + "…" * (len(fields) > _SHOWN_FIELDS)
        button = '<button type="button" class="link" data-pick="off">Turn off</button>'
        return {self._fields_sign: f'<p class="hint fields-sign">Answers come as fields: {escape(named)}. {button}</p>'}

    def _turn_off_fields(self, event: TabEvent) -> Updates:
        return self.set_controls(event, {"fields": ""}) | self._draw_fields_sign(event)


@contextmanager
def _mark_answering(event: TabEvent) -> Iterator[None]:
    event.item.is_running = event.view.is_answering = True
    try:
        yield
    finally:
        event.view.is_answering = False


def _find_turns_to_redraw(conversation: Conversation, last_before: int) -> set[int]:
    """Return the open turns, and the one that was last if it offered to go on and no longer can."""
    turns = set(range(conversation.first_unanswered_turn, len(conversation)))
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
