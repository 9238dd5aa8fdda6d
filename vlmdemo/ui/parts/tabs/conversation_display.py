"""How the Chat and Compare tabs draw a conversation. `conversation_tab.py` adds the events that change it."""

import time
from collections.abc import Iterator
from functools import partial
from html import escape
from typing import IO, NamedTuple

from vlmdemo.api.web_page.page import list_threads, render_web_page
from vlmdemo.chat import saved
from vlmdemo.chat.conversation import Conversation
from vlmdemo.chat.history.item import Item
from vlmdemo.core.errors import UserError
from vlmdemo.core.fields import is_schema
from vlmdemo.evals.arena.blind import is_vote_current
from vlmdemo.evals.batches.reporting.document import MAX_TITLE_LENGTH, Foreword
from vlmdemo.ui.parts.keep.export_dialog import create_export_dialog, make_file_stem
from vlmdemo.ui.parts.message_box.drafts import locate_files
from vlmdemo.ui.parts.message_box.message_box import MessageBox, create_task_buttons
from vlmdemo.ui.parts.panel.panel import create_panel
from vlmdemo.ui.parts.reply.answer_view import AnswerView, change_view
from vlmdemo.ui.parts.tabs.event import TabEvent
from vlmdemo.ui.parts.tabs.item_tab import ItemTab
from vlmdemo.ui.parts.transcript.transcript import Transcript, create_transcript_widget
from vlmdemo.ui.server.urls import make_download_url
from vlmdemo.ui.widgets import Updates

_FOLLOW_INTERVAL_S = 0.9  # between redraws of an answer that another page asked for
_MAX_FIELDS_NOTICE_LENGTH = 60  # characters


class ConversationIds(NamedTuple):
    """The HTML ids of a conversation's components."""

    transcript: str
    tasks: str
    message: str


class AnswerRedraw(NamedTuple):
    """What each redraw of the transcript needs while answers stream."""

    renderer: Transcript
    turns: set[int]  # the turns to redraw; another event may add one while the answers stream
    base_revision: str  # the revision that the page showed before the change


class ConversationDisplay(ItemTab):
    """A tab that draws a transcript and a message box."""

    def add_conversation_components(self, ids: ConversationIds, welcome: str, placeholder: str) -> None:
        """Add the transcript, the task buttons and the message box to the page. `welcome` shows while it is empty."""
        self.transcript = create_transcript_widget(self.kind, ids.transcript, welcome)
        self.task_buttons = create_task_buttons(ids.tasks)
        self.control_components["task"] = self.task_buttons
        self.message_box = MessageBox(self.kind, self.settings, ids.message, placeholder)
        self.fields_notice = create_panel("", f"{ids.message}-fields")
        self.export_dialog = create_export_dialog(self.kind)

    # Hooks for subclasses.

    def make_transcript_renderer(self, item: Item) -> Transcript:
        """Return the object that renders the item's turns during one event."""
        return Transcript(item, self.picker.is_allowed)

    def draw_after_change(self, event: TabEvent, busy: bool) -> Updates:
        """Draw the subclass's own components, when the conversation was opened or changed.

        `busy` says whether an answer is under way.
        """
        return {}

    def draw_during_answer(self, event: TabEvent, has_ended: bool) -> Updates:
        """Draw the subclass's own components with each redraw of a streaming answer, and once more when it ends."""
        return {}

    def check_exportable(self, item: Item) -> None:
        """Raise a UserError unless the item may be written to a file as it is now."""
        if len(item.conversation) == 0:
            raise UserError("There is nothing to export yet.")

    # The whole tab.

    def draw_item(self, event: TabEvent) -> Updates:
        item = event.item
        busy = item.is_running
        transcript = self.make_transcript_renderer(item).build_update(busy=busy)
        # If another page asked for the running answer, this has the browser trigger `follow_conversation`.
        transcript["follow"] = busy and not event.tab_state.is_answering

        updates = {self.transcript: transcript}
        updates |= self.message_box.draw_buttons(busy)
        updates |= self.draw_attachments(event)
        updates |= self.draw_fields_notice(event)
        updates |= self.draw_after_change(event, busy)
        return updates

    def follow_conversation(self, event: TabEvent) -> Iterator[Updates]:
        """Draw the whole conversation. If another page asked for an answer, go on redrawing it until it ends."""
        item = event.item
        renderer = self.make_transcript_renderer(item)
        revision = item.state.revision
        first_open_turn = item.conversation.first_unanswered_turn
        updates = self.catch_up(event)
        # The flag is taken out, or the browser would trigger this handler again.
        must_follow = updates[self.transcript].pop("follow")
        yield updates
        if not must_follow:
            return
        while item.is_running and item.state.revision == revision and event.is_item_shown:
            open_turns = range(first_open_turn, len(item.conversation))
            yield {self.transcript: renderer.build_update(open_turns, busy=True)}
            time.sleep(_FOLLOW_INTERVAL_S)
        yield self.catch_up(event)

    # The Export dialog.

    def prepare_export(self, event: TabEvent) -> Updates:
        """Give the dialog the title that it starts with."""
        return {self.export_dialog: {"request": event.data.request, "title": event.item.title[:MAX_TITLE_LENGTH]}}

    def offer_export(self, event: TabEvent) -> Updates:
        """Give the dialog the URL and the name of the file that was chosen, or the reason why there is none."""
        item = event.item
        reply = {"request": event.data.request}
        try:
            self.check_exportable(item)
            title = str(event.data.title).strip() or item.title[:MAX_TITLE_LENGTH]
            foreword = Foreword.from_typed(title, str(event.data.note))
        except UserError as error:
            return {self.export_dialog: reply | {"problem": str(error)}}
        suffix = ".html" if event.data.format == "web" else saved.SUFFIX
        write = partial(self._write_export, item.id, item.owner, suffix, foreword)
        # With this type, a browser never shows the file as a page of this server.
        url = make_download_url(self.kind + suffix, "application/octet-stream", write, item.id)
        return {self.export_dialog: reply | {"url": url, "name": make_file_stem(foreword.title, self.kind) + suffix}}

    def _write_export(self, item_id: str, owner: str, suffix: str, foreword: Foreword, file: IO[bytes]) -> None:
        """Look an item up again and write its file. It may have changed or left the memory since its URL was made."""
        item = self.history.get(item_id, owner)
        if item is None:
            raise LookupError(item_id)
        self.check_exportable(item)
        if suffix == saved.SUFFIX:
            saved.write(item.conversation, file, foreword.title)
            return
        vote = item.state.round.vote
        if vote and not is_vote_current(vote, item.conversation):
            vote = None
        file.write(render_web_page(list_threads(item.conversation), foreword, vote))

    # Answers.

    def plan_answer_redraw(self, event: TabEvent, base_revision: str, previous_last_turn: int) -> AnswerRedraw:
        """Decide which turns to redraw after a change, given the revision and the last turn from before it."""
        turns = _find_turns_to_redraw(event.item.conversation, previous_last_turn)
        event.tab_state.redrawn_turns = turns  # the same set, so that `show_answer_view` can add to it
        return AnswerRedraw(self.make_transcript_renderer(event.item), turns, base_revision)

    def draw_answer_start(self, event: TabEvent, redraw: AnswerRedraw) -> Updates:
        updates = self._draw_turns(redraw, busy=True)
        updates |= self.message_box.draw_buttons(busy=True)
        updates |= self.draw_address(event)
        updates |= self.draw_after_change(event, busy=True)
        return updates

    def draw_answer_progress(self, event: TabEvent, redraw: AnswerRedraw) -> Updates:
        return self._draw_turns(redraw, busy=True) | self.draw_during_answer(event, has_ended=False)

    def draw_answer_end(self, event: TabEvent, redraw: AnswerRedraw) -> Updates:
        updates = self._draw_turns(redraw, busy=False)
        updates |= self.message_box.draw_buttons(busy=False)
        updates |= self.draw_during_answer(event, has_ended=True)
        return updates

    def _draw_turns(self, redraw: AnswerRedraw, busy: bool) -> Updates:
        turns = redraw.turns.copy()  # since another thread may add to them
        return {self.transcript: redraw.renderer.build_update(turns, busy, redraw.base_revision)}

    def show_answer_view(self, event: TabEvent) -> Iterator[Updates]:
        """Show another view of an answer, such as its raw text, or the attention for one of its tokens."""
        item = event.item
        turn = int(event.data.turn)
        token_index = event.data.token
        exchange = item.conversation.get_exchange(turn, int(event.data.column))
        renderer = self.make_transcript_renderer(item)
        if token_index is not None and exchange.request:  # computing attention runs the model
            self.picker.check_allowed(exchange.request.model)
        answer_view = AnswerView(str(event.data.view), token_index, bool(event.data.relative))
        for _ in change_view(exchange, answer_view, self.engine, event.visitor.id):
            if event.tab_state.is_answering:
                # Two streams that draw one transcript would overwrite each other. So leave this turn to the stream of
                # the running answer.
                event.tab_state.redrawn_turns.add(turn)
                yield {}
            else:
                yield {self.transcript: renderer.build_update([turn], item.is_running)}

    # The message being written.

    def sync_tab_state(self, event: TabEvent) -> None:
        """Take in the draft that came with the event, unless the server has seen a later version of it."""
        browser_draft = event.address.draft
        if browser_draft and browser_draft.version > event.tab_state.draft.version:
            event.tab_state.draft = locate_files(browser_draft, event.item, self.uploads, event.page.username)
            # Deleting the item then also deletes the files that were attached, but never sent.
            event.item.ever_attached.update(event.tab_state.draft.paths)

    def draw_attachments(self, event: TabEvent) -> Updates:
        return self.message_box.draw_attachments(event.visitor, event.tab_state.draft)

    def draw_fields_notice(self, event: TabEvent) -> Updates:
        """Say beside the message box that answers will come as fields, since the Fields setting is folded away."""
        typed_fields = event.tab_state.controls["fields"] or ""
        fields = " ".join(typed_fields.split())
        if not fields:
            return {self.fields_notice: ""}
        if is_schema(fields):
            description = "those of your schema"
        elif len(fields) > _MAX_FIELDS_NOTICE_LENGTH:
            description = fields[:_MAX_FIELDS_NOTICE_LENGTH] + "…"
        else:
            description = fields
        button = '<button type="button" class="link" data-pick="off">Turn off</button>'
        notice = f'<p class="hint fields-sign">Answers come as fields: {escape(description)}. {button}</p>'
        return {self.fields_notice: notice}


def _find_turns_to_redraw(conversation: Conversation, previous_last_turn: int) -> set[int]:
    """Return the turns that await an answer, and the previous last turn if one of its answers did not end well.

    Such an answer shows a button like Continue, which must go once its turn is no longer the last.
    """
    turns = set(range(conversation.first_unanswered_turn, len(conversation)))
    if 0 <= previous_last_turn < len(conversation):
        exchanges = [thread[previous_last_turn] for thread in conversation.threads]
        all_ended_well = all(exchange.answer.finish == "stop" and not exchange.error for exchange in exchanges)
        if not all_ended_well:
            turns.add(previous_last_turn)
    return turns
