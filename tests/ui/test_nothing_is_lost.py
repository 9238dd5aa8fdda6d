"""Random actions from two pages on two servers that share a data folder, with streams that break and with restarts.

A plain model of what was acknowledged is kept beside them. What a fresh server reads from the folder must match it.
"""

import shutil
import tempfile
from itertools import count
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from tests.scripted_engine import MOLMO
from tests.support import DATA
from tests.ui.pages import Page, Server
from vlmdemo.chat.history.history import History
from vlmdemo.core.settings import Settings
from vlmdemo.ui.parts.transcript.examples import CLOSER_EXAMPLE_BUDGET

PICTURE = DATA / "inputs/thin.png"
PAGES = st.sampled_from([0, 1])
# The model's server fails after so many tokens. After so many updates, the page's connection breaks, the server is
# killed, or the user presses Stop.
FATES = st.sampled_from(["fails 1", "killed 3", "whole", "breaks 1", "breaks 3", "fails 0", "killed 1", "stopped 3"])


@pytest.fixture(scope="module")
def servers():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRADIO_TEMP_DIR", tempfile.gettempdir())
        first = Server()
        patch.setenv("GRADIO_TEMP_DIR", tempfile.gettempdir())
        yield first, Server()


def describe(conversation):
    """Return each question with its files' names, and with its answers if every column has finished one."""
    turns = []
    for exchanges in zip(*conversation.threads, strict=True):
        question, is_whole = exchanges[0].question, all(each.answer.finish == "stop" for each in exchanges)
        answers = {each.answer.text for each in exchanges} if is_whole else None
        turns.append((question.text, [media.path.name for media in question.media], answers))
    return turns


class TwoPages(RuleBasedStateMachine):
    def __init__(self, servers, root):
        super().__init__()
        self.servers, self.root, self.numbers = servers, Path(tempfile.mkdtemp(dir=root)), count()
        self.folder = self.root / "data"
        self.turns = []  # as `describe` gives them
        self.undo_steps = []  # the turns as they were before each change that Undo takes back
        self.drafts = {}  # the text and the number of files of each draft that a server has acknowledged, by id

    @initialize(kind=st.sampled_from(["chat", "comparison"]), on_one_server=st.booleans())
    def open_pages(self, kind, on_one_server):
        for server in self.servers:
            server.start(self.folder)
        first = Page(self.servers[0], kind)
        self.pages, self.id, self.owner = [first], first.address["id"], first.address["visitor"]
        self.send(0, "whole", False)
        self.pages.append(Page(self.servers[0 if on_one_server else 1], kind, self.id))
        if kind == "chat":
            self.pages[1].do("choose_model", model=MOLMO, request=1)

    @rule(page=PAGES, with_file=st.booleans())
    def type(self, page, with_file):
        self.pages[page].type(f"word{next(self.numbers)}", *[PICTURE] * with_file)
        self.pulse(page)

    @rule(page=PAGES)
    def pulse(self, page):
        draft = self.pages[page].draft
        if self.pages[page].pulse():
            self.drafts[draft["id"]] = draft["text"], len(draft["attachments"])

    @rule(page=PAGES, fate=FATES, with_file=st.booleans())
    def send(self, page, fate, with_file):
        self.pages[page].type(f"question{next(self.numbers)}")
        if with_file:
            self.type(page, True)
        draft = self.pages[page].draft
        was_taken, answers = self._answer(page, fate, "send")
        if was_taken:
            self.drafts.pop(draft["id"], None)
            self.undo_steps.append(self.turns)
            self.turns = [*self.turns, (draft["text"], [PICTURE.name] * len(draft["attachments"]), answers)]
        else:
            assert self.pages[page].draft == draft

    @rule(page=PAGES, fates=st.lists(FATES.filter(lambda fate: not fate.startswith("stopped")), min_size=1, max_size=3))
    def retry(self, page, fates):
        for fate in ["whole", *fates]:  # first so that there is an answer to lose
            was_taken, answers = self._answer(page, fate, "handle_action", do="retry")
            if was_taken and answers:
                self.turns = [*self.turns[:-1], (*self.turns[-1][:2], answers)]
            self.all_that_was_acknowledged_is_stored()

    @rule(page=PAGES, fate=FATES, turn=st.integers(0, 2))
    def edit(self, page, fate, turn):
        text = f"edited{next(self.numbers)}"
        was_taken, answers = self._answer(page, fate, "handle_action", do="edit", at=turn, text=text)
        if was_taken:
            self.undo_steps.append(self.turns)
            self.turns = [*self.turns[:turn], (text, self.turns[turn][1], answers)]

    @rule(page=PAGES)
    def undo(self, page):
        page = self.pages[page]
        page.requests.clear()
        page.do("handle_action", do="undo")
        if page.requests:
            # The reply is dropped here, so the question must be among the stored drafts.
            question, files, _ = self.turns[-1]
            self.drafts[page.requests[0]["draft"]["id"]] = question, len(files)
            self.turns = self.undo_steps.pop()

    @rule(page=PAGES, column=st.integers(0, 2))
    def remove_a_column_and_undo(self, page, column):
        page = self.pages[page]
        if page.kind == "comparison":
            page.pulse()
            with page.server.history.change_content(page.item):
                page.item.conversation.remove_column(column % 2)
            self.restart(0)
            page.do("handle_action", do="undo")
            assert len(page.item.conversation.columns) == 2

    @rule(page=PAGES)
    def restart(self, page):
        self.pages[page].server.start(self.folder)

    @rule(page=PAGES)
    def expire(self, page):
        server = self.pages[page].server
        server.history.expire(-1)
        server.uploads.expire(-1, server.history.list_paths_in_use())

    @invariant()
    def all_that_was_acknowledged_is_stored(self):
        uploads = self.root / "uploads"
        history = History(Settings(data_dir=str(self.folder)), uploads, lambda _, digest: uploads / digest, None)
        item = history.get(self.id, self.owner)
        assert describe(item.conversation) == self.turns
        assert all(path.read_bytes() == PICTURE.read_bytes() for path in item.paths)
        stored = {draft.id: (draft.text, len(draft.paths)) for draft in item.unsent_drafts}
        assert stored.items() >= self.drafts.items()
        for before in reversed(self.undo_steps):
            item.conversation.undo()
            assert describe(item.conversation) == before

    def _answer(self, number, fate, handler, **data):
        """Return whether the server took the request, and the answer that all columns gave if they finished."""
        page, (how, _, after) = self.pages[number], fate.partition(" ")
        engine, model, warnings = page.server.engine, page.model, len(page.warnings)
        engine.text = f"Answer {next(self.numbers)} in five words."
        engine.fails_after = int(after) if how == "fails" else None
        engine.requests.clear()
        updates = page.begin(handler, **data)
        for shown, _ in enumerate(updates, 1):
            if len(page.warnings) > warnings:
                assert not engine.requests
                was_behind = "has changed since" in page.warnings[-1]  # and has caught up, so the user tries again
                return self._answer(number, fate, handler, **data) if was_behind else (False, None)
            if how in ("whole", "fails") or shown < int(after):
                continue
            if how == "stopped":
                page.do("stop")
                continue
            if how == "killed":  # The folder is as it would be without any clean-up.
                page.server.history.save(page.item)  # as it does every few seconds during an answer
                self.folder = shutil.copytree(self.folder, self.root / f"data{next(self.numbers)}")
            break
        updates.close()
        if how == "killed":
            for server in self.servers:
                server.start(self.folder)
        if page.kind == "chat":
            assert {request.model for request in engine.requests} <= {model}
        return True, {engine.text} if how == "whole" else None


def test_nothing_that_was_acknowledged_is_lost(servers, tmp_path):
    limits = settings(max_examples=20, stateful_step_count=15)
    run_state_machine_as_test(lambda: TwoPages(servers, tmp_path), settings=limits)


def test_a_retry_whose_stream_closes_at_its_first_update_leaves_the_earlier_answer(servers, tmp_path):
    server = servers[0].start(tmp_path)
    server.engine.text, server.engine.fails_after = "A cat.", None
    page = Page(server)
    page.ask("One")
    updates = page.begin("handle_action", do="retry")
    next(updates)
    updates.close()
    page.do("catch_up")
    (cell,) = page.transcript["turns"]["0"]["cells"]
    assert cell["raw"] == "A cat."
    assert ">Retry<" in cell["actions"]


def test_one_chat_does_not_collect_drafts_without_end(servers, tmp_path):
    page = Page(servers[0].start(tmp_path))
    were_stored = []
    for number in range(52):
        page.clear_box()
        page.type(f"Draft {number}")
        were_stored.append(page.pulse())
    assert were_stored == [True] * 50 + [False] * 2


def test_a_control_that_another_page_sets_while_a_question_is_being_added_does_not_apply_to_it(
    servers, tmp_path, monkeypatch
):
    server = servers[0].start(tmp_path)
    server.engine.text, server.engine.fails_after = "A cat.", None
    sender = Page(server)
    other_page = Page(server, item_id=sender.address["id"])
    tab = sender.tab

    def set_controls(event):
        return tab.set_controls(event, {"system": "Answer in French.", "four_bit": True})

    monkeypatch.setattr(tab, "set_other_controls", set_controls, raising=False)
    monkeypatch.setattr(tab, "admit_question", lambda item, question: other_page.do("set_other_controls"))
    sender.ask("One")

    assert sender.item.conversation.get_exchange(0).request.options.system == ""
    assert not sender.item.conversation.columns[0].four_bit
    assert sender.item.state.controls["system"] == "Answer in French."


def test_the_example_of_a_closer_look_runs_on_its_own_budget(servers, tmp_path):
    server = servers[0].start(tmp_path)
    server.engine.text, server.engine.fails_after = "A cat.", None
    page = Page(server)
    page.do("handle_action", do="example", at=0)

    options = page.item.conversation.get_exchange(0).request.options
    assert options.closer
    assert options.budget == CLOSER_EXAMPLE_BUDGET
    assert page.item.state.controls["budget"] == str(CLOSER_EXAMPLE_BUDGET)
