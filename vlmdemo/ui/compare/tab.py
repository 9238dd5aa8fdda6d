"""The Compare tab: a conversation of several columns, with the column editor, blind rounds and the leaderboard."""

from html import escape
from typing import Any

import gradio as gr

from vlmdemo.chat.column import Column, make_titles
from vlmdemo.chat.conversation import Conversation
from vlmdemo.chat.history.item import Item, RoundVote
from vlmdemo.core.errors import UserError
from vlmdemo.evals.arena.blind import make_vote, shuffle_columns
from vlmdemo.evals.arena.votes import VoteStore
from vlmdemo.families.request import Turn
from vlmdemo.ui.compare.blind import is_secret
from vlmdemo.ui.compare.leaderboard import render_leaderboard
from vlmdemo.ui.compare.transcript import ComparisonTranscript
from vlmdemo.ui.parts.controls.column_editor import LETTERS, apply_edit, render_editor
from vlmdemo.ui.parts.controls.controls import add_option_controls, read_options
from vlmdemo.ui.parts.message_box.drafts import open_attachment
from vlmdemo.ui.parts.panel.panel import create_panel
from vlmdemo.ui.parts.tabs.conversation_display import ConversationIds
from vlmdemo.ui.parts.tabs.conversation_tab import ConversationTab
from vlmdemo.ui.parts.tabs.event import TabEvent
from vlmdemo.ui.parts.viewers.search_plan import list_search_turns, render_search_plan
from vlmdemo.ui.services import Services
from vlmdemo.ui.widgets import Updates, add_listener, combine_triggers, render_problem, warn

ALLOWED_COLUMN_COUNTS = range(2, 5)

_WELCOME = "One message goes to every column. Drop in a file, try an example, or"
_PLACEHOLDER = "Ask every column, or drop or paste a file"


class CompareTab(ConversationTab):
    """The components of the Compare tab, and the handlers of the events that only this tab has."""

    kind = "comparison"

    def __init__(self, services: Services, address_field: gr.Textbox, tab: gr.Tab) -> None:
        """Add the column editor, the conversation, the settings and the leaderboard to the page, with listeners."""
        super().__init__(services, address_field)
        self._votes = VoteStore(self.settings)

        self._column_editor = create_panel("", "compare-columns")
        ids = ConversationIds(transcript="comparison", tasks="compare-task", message="compare-message")
        self.add_conversation_components(ids, _WELCOME, _PLACEHOLDER)
        self._search_plans = create_panel("", "compare-search")
        with gr.Accordion("Settings for all columns", open=False):
            self.control_components |= add_option_controls()
        with gr.Accordion("Leaderboard", open=False, elem_id="leaderboard-section") as leaderboard_section:
            self._leaderboard = create_panel("", "leaderboard")

        self.listen_to_conversation(self._column_editor, self._leaderboard, self._search_plans)
        plan_changed = combine_triggers(
            self.task_buttons.input, self.message_box.attachments.input, self.control_components["frames"].input
        )
        self.listen(
            plan_changed, self._draw_search_plans, [self._search_plans], ignore_if_lost=True, trigger_mode="always_last"
        )
        self.store_columns_on_input(self._column_editor)
        add_listener(leaderboard_section.expand, lambda: render_leaderboard(self._votes), None, self._leaderboard)
        self.listen_in_turn(
            tab.select,
            self._redraw_on_select,
            outputs=[self._column_editor],
            ignore_if_lost=True,
            inputs={address_field},
        )
        for widget in (self._column_editor, self.transcript):
            self.listen_to_choices(widget, widget.pick, self.handle_pick, inputs={address_field})

    # Hooks of the base classes.

    def get_shown_columns(self, event: TabEvent) -> list[Column]:
        """Return the columns for the browser. During a blind round they are sorted, since their order is the secret."""
        columns = event.item.conversation.columns
        if is_secret(event.item):
            return sorted(columns, key=lambda column: column.spec)
        return columns

    def make_transcript_renderer(self, item: Item) -> ComparisonTranscript:
        return ComparisonTranscript(item, self.picker.is_allowed)

    def draw_after_change(self, event: TabEvent, busy: bool) -> Updates:
        return self._draw_column_editor(event, busy) | self._draw_search_plans(event)

    def draw_during_answer(self, event: TabEvent, has_ended: bool) -> Updates:
        """Unlock the column editor when the answers have ended."""
        return self._draw_column_editor(event, busy=False) if has_ended else {}

    def admit_question(self, item: Item, question: Turn) -> None:
        """Check a question before it is asked. If it is the first and the Blind switch is on, start a blind round."""
        round_state = item.state.round
        is_first_question = len(item.conversation) == 0
        is_blind = round_state.blind if is_first_question else is_secret(item)
        if is_blind:
            # A column that refused the task would give itself away, so the question is refused for all of them.
            task_errors = self.collect_task_errors(item, question)
            if task_errors:
                raise min(task_errors, key=str)  # The choice must not depend on the secret order of the columns.
        super().admit_question(item, question)
        if is_first_question:
            if is_blind:
                shuffle_columns(item.conversation, self.engine.device.kind)
            round_state.secret = is_blind
            round_state.result = ""
            round_state.vote = None

    def check_exportable(self, item: Item) -> None:
        if is_secret(item):
            raise UserError("A blind round can be exported once it is revealed.")
        super().check_exportable(item)

    # The message being written.

    def _draw_search_plans(self, event: TabEvent) -> Updates:
        """Say under the message box what each column's search would take, if that is the chosen task."""
        controls = event.tab_state.controls
        if controls["task"] != "when":
            return {self._search_plans: ""}
        columns = self.get_shown_columns(event)
        try:
            options = read_options(controls, self.settings)
            draft_media = []
            for attachment in event.tab_state.draft.attachments[: self.settings.max_attachments]:
                draft_media += open_attachment(attachment, event.visitor, self.settings)
            for column in columns:
                self.picker.check_allowed(column.model)
        except UserError as error:
            return {self._search_plans: render_problem(error)}
        turns = list_search_turns(event.item.conversation, draft_media)
        plans = [render_search_plan(turns, column, options, event.visitor.id, self.engine) for column in columns]
        return {self._search_plans: "".join(dict.fromkeys(plans))}  # A problem that all columns share is said once.

    # The column editor.

    def _redraw_on_select(self, event: TabEvent) -> Updates:
        """Redraw the editor when the tab is opened, to offer the models that were typed in the Chat tab meanwhile."""
        return self._draw_column_editor(event, event.item.is_running)

    def _draw_column_editor(self, event: TabEvent, busy: bool) -> Updates:
        item = event.item
        conversation = item.conversation
        if is_secret(item):
            # The editor's cards would stand above the answers, and would seem to name them.
            names = "; ".join(sorted(column.title for column in conversation.columns))
            cards = f'<p class="hint">In this round, in a secret order: {escape(names)}.</p>'
        else:
            models = self.picker.list_models(event.visitor.typed_models)
            will_be_shuffled = item.state.round.blind and len(conversation) == 0
            cards = render_editor(
                conversation,
                models,
                ALLOWED_COLUMN_COUNTS,
                locked=busy,
                lettered=not will_be_shuffled,
                shows_sizes=self.picker.is_menu_open,
            )
        return {self._column_editor: cards + self._render_blind_switch(item, busy)}

    def _render_blind_switch(self, item: Item, busy: bool) -> str:
        round_state = item.state.round
        has_begun = len(item.conversation) > 0
        was_revealed = bool(round_state.result)
        switch_differs_from_round = round_state.blind != is_secret(item)
        if has_begun and not was_revealed and switch_differs_from_round:
            note = "This applies from the next conversation."
        else:
            note = "The columns are shuffled, and stay nameless until you vote."
            if self.settings.keep_prompts:
                note += " <b>With a vote, this server stores the conversation and its files.</b>"
        checked = " checked" if round_state.blind else ""
        disabled = " disabled" if busy else ""
        checkbox = f'<input type="checkbox" data-pick="blind"{checked}{disabled}>'
        has_votes = " data-has-votes" if self._votes.has_votes else ""  # Until then, CSS hides the leaderboard.
        return f'<p class="blind"{has_votes}><label>{checkbox} Blind</label> <span class="hint">{note}</span></p>'

    # Changes.

    def handle_pick(self, event: TabEvent) -> Updates:
        """Handle a control in the column editor or the transcript, and redraw the tab."""
        extra_updates = {}
        with self.lock_for_change(event):
            try:
                extra_updates = self._apply_pick(event.item, str(event.data.name), event.data.value)
                event.item.record_change(event.page.id)
            except UserError as error:
                warn(error)  # The redraw below puts the control back as it was.
        return self.catch_up(event) | extra_updates

    def _apply_pick(self, item: Item, name: str, value: Any) -> Updates:
        """Apply the value of the control with this name. Return any updates that a redraw of the tab would lack."""
        if name == "vote":
            return self._end_blind_round(item, value)
        if name == "blind":
            item.state.round.blind = bool(value)
        elif name.startswith("diff"):
            side = 1 if name == "diff 1" else 0  # The word diff's From menu is "diff 0", and its To menu "diff 1".
            column = int(value)
            item.state.round.diff[side] = column
        elif is_secret(item):
            raise UserError("The columns cannot change during a blind round. Vote, or start a new one.")
        else:
            apply_edit(item.conversation, name, value, ALLOWED_COLUMN_COUNTS)
        return {}

    def _end_blind_round(self, item: Item, choice: str) -> Updates:
        """Record the vote, unless the choice is "reveal". Then reveal the columns, and redraw the leaderboard."""
        if not is_secret(item):
            return {}  # A second vote on a round, as from a double click, changes nothing.
        if choice == "reveal":
            result = "No vote was recorded."
        else:
            vote = make_vote(item.conversation, str(choice))
            self._votes.add(item.conversation, vote.outcome, vote.winner)
            item.state.round.vote = vote
            result = f"Your vote is in: {_describe_outcome(vote, item.conversation)}."
        item.state.round.secret = False
        item.state.round.result = result
        return {self._leaderboard: render_leaderboard(self._votes)}


def _describe_outcome(vote: RoundVote, conversation: Conversation) -> str:
    if vote.winner is None:
        return "a tie" if vote.outcome == "tie" else "all are bad"
    # The name is written down now, since the column may be changed after the vote.
    return f"{LETTERS[vote.winner]} is better. It was {make_titles(conversation.columns)[vote.winner]}"
