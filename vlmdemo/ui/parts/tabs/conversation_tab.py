"""The events that change a conversation in the Chat and Compare tabs: Send, Stop, Retry, Edit, Undo, New and more.

Most of them go through `_change_and_answer`, which locks the item, applies the change, and streams the answers that
the conversation then lacks. The drawing is in `conversation_display.py`.
"""

import secrets
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from vlmdemo.chat.conversation import Conversation
from vlmdemo.chat.history.draft import Attachment, Draft
from vlmdemo.chat.history.item import Item
from vlmdemo.chat.questions import replace_question_text
from vlmdemo.core.errors import UserError
from vlmdemo.core.options import OPTIONS_BY_NAME
from vlmdemo.engine.checkpoints import resolve
from vlmdemo.engine.job import check_task
from vlmdemo.families.request import Turn
from vlmdemo.media import Media, MissingFile, cut_region, parse_region
from vlmdemo.ui.parts.controls.controls import read_options
from vlmdemo.ui.parts.message_box.drafts import build_question, locate_files, record_draft
from vlmdemo.ui.parts.reply.clips import choose_more_frames
from vlmdemo.ui.parts.tabs.conversation_display import ConversationDisplay
from vlmdemo.ui.parts.tabs.event import OutOfDate, TabEvent
from vlmdemo.ui.parts.transcript.examples import CLOSER_EXAMPLE_BUDGET, EXAMPLES, Example
from vlmdemo.ui.parts.transcript.pacing import pace_redraws
from vlmdemo.ui.parts.viewers.viewers import make_media_key
from vlmdemo.ui.widgets import Updates, add_listener

# While answers stream, the item is stored this often, unless that would take more than this share of the time.
_SAVE_INTERVAL_S = 10
_MAX_SHARE_OF_TIME_SAVING = 0.01

_PAGE_CLOSED_MESSAGE = "This answer was cut short, because its page was closed or lost its connection."


class ConversationTab(ConversationDisplay):
    """The base class of the Chat and Compare tabs."""

    def listen_to_conversation(self, *extra_outputs: Any) -> list[Any]:
        """Add the listeners for the conversation's components. Return those that change it or its draft.

        `extra_outputs` are the subclass's own components that these events may update.
        """
        textbox = self.message_box.textbox
        attachments = self.message_box.attachments
        controls = self.control_components.values()
        self.inputs |= set(controls)
        self.outputs |= {self.transcript, self.fields_notice, *self.message_box.outputs, *controls, *extra_outputs}
        address_only = {self.address_field}

        self.store_controls_on_input()
        # The browser shows that the answer is stopping, without waiting for the server.
        add_listener(textbox.stop, None, js="() => window.vlmdemo.stopping()")
        self.listen(textbox.stop, self.stop, outputs=(), queue=False, inputs=address_only)
        self.listen(self.transcript.show, self.show_answer_view, outputs=[self.transcript], inputs=address_only)
        self.listen(self.transcript.redraw, self.follow_conversation, ignore_if_lost=True, inputs=address_only)
        self.listen(
            attachments.input,
            self.draw_attachments,
            outputs=[attachments],
            ignore_if_lost=True,
            trigger_mode="always_last",
            inputs=address_only,
        )
        self.listen(
            self.control_components["fields"].input,
            self.draw_fields_notice,
            outputs=[self.fields_notice],
            ignore_if_lost=True,
            trigger_mode="always_last",
        )
        self.listen(self.export_dialog.prepare, self.prepare_export, outputs=[self.export_dialog], inputs=address_only)
        self.listen(self.export_dialog.write, self.offer_export, outputs=[self.export_dialog], inputs=address_only)
        self.listen_to_choices(self.fields_notice, self.fields_notice.pick, self.turn_off_fields)
        # The message comes in the address. The box is an input only so that the event waits for the box's uploads.
        send_listener = self.listen(textbox.submit, self.send, inputs={*self.inputs, textbox})
        add_listener(send_listener.then, None, js=f"() => Drafts.endSending('{self.kind}')")
        return [
            send_listener,
            self.listen(self.transcript.act, self.handle_action),
            self.listen_to_choices(self.transcript, self.transcript.reformat, self.correct_box_format),
            self.listen(self.transcript.renew, self.start_new_conversation, starts_new_item=True),
            self.listen(self.transcript.region, self.attach_region),
        ]

    # Hooks for subclasses.

    def apply_page_settings(self, event: TabEvent) -> None:
        """Make the next answers run with what this page shows, whatever another page has set."""
        conversation = event.item.conversation
        conversation.shared = read_options(event.controls, self.settings)
        conversation.visitor = event.visitor.id
        for column in conversation.columns:
            self.picker.check_allowed(column.model)

    def admit_question(self, item: Item, question: Turn) -> None:
        """Raise an error if no column can do a question's task. This runs just before the question is asked."""
        errors = self.collect_task_errors(item, question)
        if len(errors) == len(item.conversation.columns):
            raise errors[0]

    def prepare_for_example(self, event: TabEvent, example: Example) -> Updates:
        """Change what an example needs changed, just before it is asked."""
        return {}

    def collect_task_errors(self, item: Item, question: Turn) -> list[UserError]:
        """Return an error for each column that cannot do a question's task."""
        if not question.task:
            return []
        errors = []
        for column in item.conversation.columns:
            try:
                check_task(resolve(column.model), (*item.conversation.questions, question))
            except UserError as error:
                errors.append(error)
        return errors

    # The message box.

    def send(self, event: TabEvent) -> Iterator[Updates]:
        """Ask the draft that came with the event, and stream the answers."""
        item = event.item
        browser_draft = event.address.draft
        if browser_draft:
            draft = locate_files(browser_draft, item, self.uploads, event.page.username)
            absorbed = browser_draft.absorbed
        else:
            draft = Draft()
            absorbed = {}
        # This empty draft replaces the sent one, so that a copy that arrives late cannot bring the message back.
        sent_marker = Draft(id=draft.id, version=draft.version, was_sent=True)
        if event.tab_state.draft == sent_marker:  # Enter was pressed twice
            yield {}
            return

        def ask_draft() -> Updates:
            self._ask(event, draft, event.controls["task"])
            record_draft(item, sent_marker, absorbed)
            event.tab_state.draft = sent_marker
            keys = [attachment.key for attachment in draft.attachments]
            clear_box = self.message_box.request_draft_change(item.id, "sent", text=draft.text, keys=keys)
            return clear_box | self._set_task_after_question(event)

        yield from self._change_and_answer(event, ask_draft)

    def stop(self, event: TabEvent) -> None:
        event.item.stop_requested = True  # `History.change_content` resets it for the next change

    def attach_region(self, event: TabEvent) -> Updates:
        """Add the region that was chosen in a viewer to the message being written."""
        candidates = _find_media_by_key(event, event.data.key)
        if not candidates:
            raise UserError("That picture is no longer here. Attach it again.")
        # The same picture may lie at several paths. If the draft has one of them, that attachment gets the region.
        attachment_keys = {attachment.path: attachment.key for attachment in event.tab_state.draft.attachments}
        attached_candidates = [media for media in candidates if media.path in attachment_keys]
        media = attached_candidates[0] if attached_candidates else candidates[0]

        region = cut_region(media, parse_region(event.data.box, event.data.span))
        attachment = Attachment.from_path(media.path, [region])
        attachment.key = attachment_keys.get(media.path, attachment.key)
        return self.message_box.request_draft_change(event.item.id, "region", attachment=attachment.model_dump())

    def turn_off_fields(self, event: TabEvent) -> Updates:
        return self.set_controls(event, {"fields": ""}) | self.draw_fields_notice(event)

    def _ask(self, event: TabEvent, draft: Draft, task: str) -> None:
        """Add a draft to the conversation as its next question."""
        conversation = event.item.conversation
        _check_files_exist(conversation.questions)
        question = build_question(draft, task, event.visitor, self.settings)
        self.admit_question(event.item, question)
        conversation.ask(question)

    def _set_task_after_question(self, event: TabEvent) -> Updates:
        """Turn the task off, unless it was a search. The next message then names another thing to find."""
        was_search = event.item.conversation.questions[-1].is_search
        return self._set_task(event, "when" if was_search else "")

    def _set_task(self, event: TabEvent, task: str) -> Updates:
        """Choose the task for the next message. `event.controls` keeps the one that came with this event.

        Unlike `set_controls`, this does not save the item, since the caller's change does.
        """
        event.tab_state.controls = event.tab_state.controls | {"task": task}
        event.item.state.controls = event.item.state.controls | {"task": task}
        return {self.task_buttons: task}

    # The transcript's buttons.

    def handle_action(self, event: TabEvent) -> Iterator[Updates]:
        """Do what a button in the transcript says.

        The event's data has the action as `do`, and as `at` the index of the example, turn or column that it is for.
        Its `text` is the edited message, or the box of a closer look.
        """
        action = event.data.do
        index = int(event.data.at)
        if action == "undo":
            yield self._undo(event)
        elif action == "search":
            # The frames that suited a question would be far too few for a search.
            yield self.set_controls(event, {"task": "when", "frames": ""}) | self.draw_after_change(event, busy=False)
        elif action == "example":
            yield from self._change_and_answer(event, partial(self._ask_example, event, index))
        else:
            yield from self._change_and_answer(event, partial(self._ask_again, event, action, index))

    def start_new_conversation(self, event: TabEvent) -> Updates:
        """Start a conversation with the same settings. The draft stays with the one that it was written in."""
        budget_change = event.item.state.example_budget
        self.move_to_new_item(event)
        if event.controls["task"] == "when":  # the clip stays behind
            self.set_controls(event, {"task": ""})
        if budget_change:  # an example changed the budget, so undo that unless the visitor has set another since
            budget_of_example, previous_budget = budget_change
            if event.controls["budget"] == budget_of_example:
                self.set_controls(event, {"budget": previous_budget})
        return self.show_item(event, add_back_step=True)

    def _undo(self, event: TabEvent) -> Updates:
        """Take back the last change. If that removes a question, put it back into the message box."""
        item = event.item
        box_updates: Updates = {}
        with self.lock_for_change(event):
            self._check_revision(event)
            question = item.conversation.undo()
            if question:
                draft = Draft.from_question(question)
                draft.id = secrets.token_hex(8)
                draft.version = round(time.time() * 1000)  # the browser's versions are times in milliseconds too
                # It is stored at once, since the reply that puts it into the box may never arrive.
                item.keep_draft(draft)
                box_updates = self.message_box.request_draft_change(item.id, "return", draft=draft.model_dump())
                box_updates |= self._set_task(event, question.task or "")
            item.record_change(event.page.id)
            item.updated = time.time()  # this moves it to the top of the history, which unlocking it does not
        return self.catch_up(event) | box_updates

    def correct_box_format(self, event: TabEvent) -> Updates:
        """Draw an answer's marks in the box format that was chosen under it. Nothing is asked again."""
        box_format = OPTIONS_BY_NAME["box_format"].parse(str(event.data.box_format))
        with self.lock_for_change(event):
            event.item.conversation.correct_box_format(int(event.data.turn), int(event.data.column), box_format)
            event.item.record_change(event.page.id)
        return self.catch_up(event)

    def _ask_example(self, event: TabEvent, index: int) -> Updates:
        """Ask one of the examples. The example of a closer look runs on a small budget, with `closer` turned on."""
        example = EXAMPLES[index]
        conversation = event.item.conversation
        updates = self.prepare_for_example(event, example)
        self._ask(event, example.draft, example.task)
        updates |= self._set_task_after_question(event)
        if example.ability != "closer":
            return updates

        # The control shows the example's budget, and gets its previous value back in `start_new_conversation`.
        budget_text = str(CLOSER_EXAMPLE_BUDGET)
        event.item.state.example_budget = (budget_text, event.controls["budget"])
        updates |= self.set_controls(event, {"budget": budget_text})
        conversation.shared = replace(conversation.shared, budget=CLOSER_EXAMPLE_BUDGET)

        # An exchange that has a request is run with it, so `closer` applies to this answer and not to later ones.
        turn = len(conversation) - 1
        exchange = conversation.get_exchange(turn)
        request = conversation.build_request(0, turn, exchange.question)
        exchange.request = replace(request, options=replace(request.options, closer=True))
        return updates

    def _ask_again(self, event: TabEvent, action: str, index: int) -> Updates:
        """Reopen a question that was asked before: edit it, retry it, resume its pages, or go on with an answer."""
        self._check_revision(event)
        conversation = event.item.conversation
        if action == "edit":
            old_question = conversation.get_message(index)
            question = replace_question_text(old_question, str(event.data.text), self.settings)
            _check_files_exist([*conversation.questions[:index], old_question])
            conversation.edit(index, question)
            return {}
        _check_files_exist(conversation.questions)
        if action == "retry":
            conversation.retry()
        elif action == "resume":
            conversation.resume_conversion(index)
        else:
            self._reopen_last_answer(conversation, action, column=index, region=event.data.text)
        return {}

    def _reopen_last_answer(self, conversation: Conversation, action: str, column: int, region: str) -> None:
        """Continue a column's last answer, or redo it closer, with more frames or resampled, on the same model.

        `region` is the box that the visitor drew for a closer look. If it is empty, the model chooses where to look.
        """
        exchange = conversation.get_exchange(len(conversation) - 1, column)
        request = exchange.request
        if request is None:
            raise UserError("That question has not been asked yet.")
        self.picker.check_allowed(request.model)
        if action == "closer":
            conversation.look_closer(column, parse_region(region))
        elif action == "continue":
            conversation.continue_answer(column)
        elif action == "more_frames":
            frame_count = choose_more_frames(exchange)
            if frame_count is None:
                raise UserError("This answer cannot have more frames.")
            conversation.retry_with_frames(column, frame_count)
        else:  # "resample"
            conversation.retry_after_loop(column)

    def _check_revision(self, event: TabEvent) -> None:
        """Refuse a button that was pressed on an earlier revision, as the second click of a double click is.

        `lock_for_change` would let that through, since it looks only for changes by other pages.
        """
        if event.data.revision != event.item.state.revision:
            raise OutOfDate(self.kind)

    # Answering.

    def _change_and_answer(self, event: TabEvent, change: Callable[[], Updates]) -> Iterator[Updates]:
        """Lock the item, call `change` to change its conversation, and stream the answers that it then lacks."""
        item = event.item

        def explain_stop() -> str:
            return "" if item.stop_requested else _PAGE_CLOSED_MESSAGE

        with self.lock_for_change(event):
            self.apply_page_settings(event)  # first, since a bad setting must leave the conversation as it is
            conversation = item.conversation
            base_revision = item.state.revision
            previous_last_turn = len(conversation) - 1
            change_updates = change()
            with conversation.finish_answers_on_exit(explain_stop), _mark_answering(event):
                item.record_change(event.page.id)
                self.history.save(item)
                redraw = self.plan_answer_redraw(event, base_revision, previous_last_turn)
                yield self.draw_answer_start(event, redraw) | change_updates
                with closing(self._stream_answers(item)) as redraw_moments:
                    for _ in redraw_moments:
                        yield self.draw_answer_progress(event, redraw)
        yield self.draw_answer_end(event, redraw)

    def _stream_answers(self, item: Item) -> Generator[None, None, None]:
        """Run the open answers, yield whenever they are worth a redraw, and store them now and then."""
        next_save_at = time.monotonic() + _SAVE_INTERVAL_S
        has_spare_core = self.engine.device.has_spare_core
        with closing(item.conversation.stream(self.engine)) as answer_events:
            for _ in pace_redraws(answer_events, has_spare_core, should_stop=lambda: item.stop_requested):
                yield
                now = time.monotonic()
                if now > next_save_at:
                    self.history.save(item)
                    save_s = time.monotonic() - now
                    next_save_at = now + max(_SAVE_INTERVAL_S, save_s / _MAX_SHARE_OF_TIME_SAVING)


@contextmanager
def _mark_answering(event: TabEvent) -> Iterator[None]:
    """Record that this tab is being sent an answer. `item.is_running` is reset when the item is unlocked."""
    event.item.is_running = True
    event.tab_state.is_answering = True
    try:
        yield
    finally:
        event.tab_state.is_answering = False


def _find_media_by_key(event: TabEvent, key: str) -> list[Media]:
    """Return the media that a viewer names by this key, from the conversation, the opened files and the Tiles tab."""
    visitor = event.visitor
    known_media = [*event.item.conversation.media, *visitor.list_opened_media()]
    if visitor.tiles_choices:
        known_media += visitor.tiles_choices.inputs
    return [media for media in known_media if make_media_key(media) == key and not isinstance(media, MissingFile)]


def _check_files_exist(questions: list[Turn]) -> None:
    """Refuse to go on from messages whose files the model could no longer be given."""
    for question in questions:
        for media in question.media:
            if isinstance(media, MissingFile):
                raise UserError(
                    f"{media.path.name} is missing from the history's folder, so this conversation cannot go on. "
                    "Undo the message that holds it, or start a new one."
                )
