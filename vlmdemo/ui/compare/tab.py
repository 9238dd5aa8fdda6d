"""The Compare tab: a conversation of several columns, with their editor, blind rounds and the leaderboard."""

from html import escape
from typing import IO, Any

import gradio as gr

from vlmdemo.chat.column import Column
from vlmdemo.chat.history.item import Item
from vlmdemo.core.errors import UserError
from vlmdemo.evals.arena import blind
from vlmdemo.evals.arena.votes import VoteStore
from vlmdemo.families.request import Turn
from vlmdemo.ui.compare.leaderboard import leaderboard
from vlmdemo.ui.compare.transcript import ComparisonTranscript, is_secret
from vlmdemo.ui.parts.controls.column_editor import LETTERS, apply_edit, render_editor
from vlmdemo.ui.parts.controls.controls import add_option_controls
from vlmdemo.ui.parts.panel.panel import create_panel
from vlmdemo.ui.parts.tabs.conversation_display import ConversationIds
from vlmdemo.ui.parts.tabs.conversation_tab import ConversationTab
from vlmdemo.ui.parts.tabs.event import TabEvent
from vlmdemo.ui.services import Services
from vlmdemo.ui.widgets import Updates, add_listener, warn

ALLOWED_COLUMN_COUNTS = range(2, 5)
_WELCOME = "One message goes to every column. Drop in a file, try an example, or"
_OUTCOMES = {"tie": "a tie", "all_bad": "all are bad"}


class CompareTab(ConversationTab):
    kind = "comparison"

    def __init__(self, services: Services, address: gr.Textbox, tab: gr.Tab) -> None:
        super().__init__(services, address)
        self._votes, self._editor = VoteStore(self.settings), create_panel("", "compare-columns")
        names = ConversationIds(transcript="comparison", tasks="compare-task", message="compare-message")
        self.add_conversation(names, _WELCOME, "Ask every column, or drop or paste a file")
        with gr.Accordion("Settings for all columns", open=False):
            self.control_components |= add_option_controls()
        with gr.Accordion("Leaderboard", open=False) as board:
            self._board = create_panel("", "leaderboard")

        self.listen_to_conversation(self._editor, self._board)
        self.store_columns_on_input(self._editor)
        add_listener(board.expand, lambda: leaderboard(self._votes), None, self._board)
        # For the models that were typed in the Chat tab meanwhile.
        self.listen(tab.select, self.enter, [self._editor], ignore_if_lost=True, inputs={address})
        for event in (self._editor.pick, self.transcript.pick):
            self.listen(
                event, self.handle_pick, inputs={address}, concurrency_limit=1
            )  # so that replies keep their order

    def get_shown_columns(self, event: TabEvent) -> list[Column]:
        columns = event.item.conversation.columns
        # The order of a blind round is still to be voted on.
        return sorted(columns, key=lambda column: column.spec) if is_secret(event.item) else columns

    def create_transcript(self, item: Item) -> ComparisonTranscript:
        return ComparisonTranscript(item, self.picker.is_allowed)

    def enter(self, event: TabEvent) -> Updates:
        return self.draw_after_change(event, event.item.is_running)

    def draw_after_change(self, event: TabEvent, busy: bool) -> Updates:
        item, columns = event.item, event.item.conversation.columns
        begun, secret, wanted = bool(len(item.conversation)), is_secret(item), item.state.round.blind
        if secret:  # cards above the answers would seem to name them
            names = "; ".join(sorted(column.title for column in columns))
            cards = f'<p class="hint">In this round, in a secret order: {escape(names)}.</p>'
        else:
            offers = self.picker.list_models(event.visitor.typed_models)
            cards = render_editor(item.conversation, offers, ALLOWED_COLUMN_COUNTS, busy, begun or not wanted)
        note = "The columns are shuffled, and stay nameless until you vote."
        if self.settings.keep_prompts:
            note += " <b>With a vote, this server stores the conversation and its files.</b>"
        if begun and wanted != secret and not item.state.round.result:
            note = "This applies from the next conversation."
        switch = f'<input type="checkbox" data-pick="blind"{" checked" if wanted else ""}{" disabled" if busy else ""}>'
        return {
            self._editor: f'{cards}<p class="blind"><label>{switch} Blind</label> <span class="hint">{note}</span></p>'
        }

    def draw_during_answer(self, event: TabEvent, has_ended: bool) -> Updates:
        return self.draw_after_change(event, busy=False) if has_ended else {}

    def admit_question(self, item: Item, question: Turn) -> None:
        first = not len(item.conversation)
        secret = item.state.round.blind if first else is_secret(item)
        if secret and (refusals := self.collect_task_errors(item, question)):  # one column's refusal would name it
            raise min(refusals, key=str)
        super().admit_question(item, question)
        if first:
            if secret:
                blind.shuffle_columns(item.conversation, self.engine.device.kind)
            item.state.round.secret, item.state.round.result = secret, ""

    def write_saved_file(self, item: Item, file: IO[bytes]) -> None:
        if is_secret(item):
            raise UserError("A blind round can be saved once it is revealed.")
        super().write_saved_file(item, file)

    def handle_pick(self, event: TabEvent) -> Updates:
        more = {}
        with self.lock_for_change(event):
            try:
                more = self._apply_pick(event.item, str(event.data.name), event.data.value)
                event.item.record_change(event.page.id)
            except UserError as error:
                warn(error)  # and the redraw puts the control back
        return self.catch_up(event) | more

    def _apply_pick(self, item: Item, name: str, value: Any) -> Updates:
        if name == "vote":
            return self._vote(item, value)
        if name == "blind":
            item.state.round.blind = bool(value)
        elif name.startswith("diff"):
            item.state.round.diff[name == "diff 1"] = int(value)
        elif is_secret(item):
            raise UserError("The columns cannot change during a blind round. Vote, or start a new one.")
        else:
            apply_edit(item.conversation, name, value, ALLOWED_COLUMN_COUNTS)
        return {}

    def _vote(self, item: Item, choice: str) -> Updates:
        """A second vote on a round, as from a double click, changes nothing."""
        if not is_secret(item):
            return {}
        result = "No vote was recorded."
        if choice != "reveal":
            winner = None if choice in _OUTCOMES else int(choice)
            if not blind.can_vote(item.conversation) or winner not in (None, *range(len(item.conversation.columns))):
                raise UserError("There is nothing to vote on: every column must have answered.")
            self._votes.add(
                item.conversation, "better" if winner is not None else "tie" if choice == "tie" else "all_bad", winner
            )
            result = f"Your vote is in: {_OUTCOMES.get(choice) or f'{LETTERS[winner or 0]} is better'}."
        item.state.round.secret, item.state.round.result = False, result
        return {self._board: leaderboard(self._votes)}
