"""The Batch tab's handlers, on an engine with no model."""

import re
import shutil
import threading
from dataclasses import replace
from types import SimpleNamespace

import gradio as gr
import pytest

from tests.scripted_engine import MOLMO, QWEN, ScriptedEngine
from tests.serving import eventually
from tests.support import noise
from vlmdemo.chat.column import Column
from vlmdemo.chat.history.history import History
from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.engine.checkpoints import resolve_if_known
from vlmdemo.evals.batches.running import cells
from vlmdemo.ui.batch import job, offers
from vlmdemo.ui.batch.tab import BatchTab
from vlmdemo.ui.parts.history.history_dialog import build_dialog_value
from vlmdemo.ui.parts.tabs.address import TabAddress
from vlmdemo.ui.services import Services
from vlmdemo.ui.visitor import Visitor, Visitors
from vlmdemo.ui.widgets import create_hidden_field


class LoadedEngine(ScriptedEngine):
    def load(self, request):
        yield from ()


class Page:
    """One batch in its tab. A second `Page` on the same folder, with the batch's id, is a restart."""

    def __init__(self, folder, id=None, **settings):
        settings = Settings(data_dir=str(folder / "data"), **settings)
        picker = SimpleNamespace(
            default_pair=[Column(QWEN)],
            check_allowed=lambda model: None,
            list_models=lambda own: [],
            make_column=Column,
            is_menu_open=True,
        )
        self.history = History(settings, folder, lambda owner, digest: folder / "restored" / digest, resolve_if_known)
        with gr.Blocks(), gr.Tab() as tab:
            self.tab = BatchTab(
                Services(settings, LoadedEngine(), picker, self.history, Visitors(), None), create_hidden_field(), tab
            )
        self.item = self.history.get(id, "") if id else self.tab.create_item(Visitor())
        self.opened = self.tab.open_item(Visitor(), "", self.item)

    def call(self, data=None, values=None):
        return replace(
            self.opened, address=TabAddress(revision=self.item.state.revision), data=data, input_values=values or {}
        )

    def add(self, *paths):
        values = {self.tab._upload_button: list(map(str, paths))}
        return self.tab.add_uploads(self.call(values=values))[self.tab._file_list]

    def pick(self, name, value=""):
        return self.tab.handle_pick(self.call(SimpleNamespace(name=name, value=value)))[self.tab._file_list]

    def run(self):
        self.tab.start_batch(self.call())
        return self.outcome()

    def outcome(self):
        eventually(lambda: self.item not in job.running_batches)
        return self.tab._draw_status(self.call())[self.tab._outcome]

    @property
    def names(self):
        return [path.name for path in self.item.files]


@pytest.fixture
def pictures(tmp_path):
    paths = [tmp_path / name for name in ("a.png", "b.png", "c.png")]
    for seed, path in enumerate(paths):
        noise((32, 32), seed).save(path)
    return paths


@pytest.fixture
def page(tmp_path, fake_hub, monkeypatch):
    monkeypatch.setattr("vlmdemo.ui.batch.tab.render_editor", lambda *arguments, **options: "")
    return Page(tmp_path)


def test_the_same_button_twice_removes_one_file_and_undo_brings_it_back(page, pictures):
    first, *_ = re.findall(r'data-pick="drop" value="(\w+)"', page.add(*pictures))
    page.pick("drop", first)
    shown = page.pick("drop", first)
    assert page.names == ["b.png", "c.png"]
    assert "Removed a.png" in shown
    assert "Undo" not in page.pick("undo")
    assert page.names == ["a.png", "b.png", "c.png"]


def test_undo_brings_back_all_the_files_beside_those_added_since(page, pictures):
    page.add(*pictures[:2])
    page.pick("clear")
    assert "Removed 2 files" in page.pick("clear")
    page.add(*pictures[1:])
    page.pick("undo")
    assert page.names == ["a.png", "b.png", "c.png"]


def test_a_new_table_takes_the_place_of_the_old_one_which_can_come_back(page, pictures, tmp_path):
    for name in ("old.csv", "new.csv"):
        (tmp_path / name).write_text("file,prompt\na.png,What?")
        shown = page.add(pictures[0], tmp_path / name)
    assert page.names == ["a.png", "new.csv"]
    assert "Removed old.csv" in shown


def test_the_same_files_are_not_added_twice_after_a_restart(page, pictures, tmp_path):
    page.add(*pictures)
    restarted = Page(tmp_path, page.item.id)
    restarted.add(*pictures)
    assert restarted.names == ["a.png", "b.png", "c.png"]
    (tmp_path / "other").mkdir()
    restarted.add(shutil.copy(pictures[1], tmp_path / "other/a.png"))
    assert restarted.names == ["a.png", "b.png", "c.png", "a.png"]


def test_a_run_that_is_stopped_at_once_leaves_the_earlier_report(page, pictures, tmp_path, monkeypatch):
    page.add(*pictures)
    assert "3 cells done" in page.run()
    stopped, open_media = threading.Event(), cells.open_media
    monkeypatch.setattr(cells, "open_media", lambda *arguments: stopped.wait(60) and open_media(*arguments))
    page.tab.start_batch(page.call())
    page.tab.stop_batch(page.call())
    stopped.set()
    for shown in (page.outcome(), Page(tmp_path, page.item.id).outcome()):
        assert "3 cells done" in shown
        assert "<iframe" in shown
        assert "results.csv" in shown


def test_a_save_that_failed_is_shown_until_one_succeeds(page, pictures, tmp_path, monkeypatch):
    def refuse(*arguments, **options):
        raise UserError("The history is full.")

    page.add(*pictures)
    with monkeypatch.context() as patch:
        patch.setattr(page.history.store, "save", refuse)
        shown = page.run()
    assert "The history is full." in shown
    assert "results.csv" in shown
    page.history.retry_saving()
    assert "not saved" not in page.outcome()
    assert "3 cells done" in Page(tmp_path, page.item.id).outcome()


def test_a_batch_that_ran_while_the_history_was_full_is_stored_whole_once_there_is_room(page, pictures, tmp_path):
    full = Page(tmp_path, history_gb=1e-9)
    full.add(*pictures)
    assert "no more room" in full.run()
    assert not list((tmp_path / "data/history/batches").iterdir())
    full.history.store = page.history.store  # which has a higher limit
    full.history.retry_saving()
    assert "3 cells done" in Page(tmp_path, full.item.id).outcome()


def test_a_grade_on_a_batch_that_could_not_be_stored_is_not_called_saved(page, pictures, tmp_path):
    full = Page(tmp_path, history_gb=1e-9)
    full.add(*pictures)
    full.run()
    reply = full.tab.save_grades(full.call(SimpleNamespace(request=1, batch=full.item.id, changes={})))
    assert "no more room" in reply[full.tab._grading]["error"]


def choose(page, offer, action, **values):
    data = SimpleNamespace(offer=offer, action=action, values=values)
    return page.tab.handle_offer(page.call(data))[page.tab._offer_form]


def test_a_judge_that_the_visitor_may_not_use_is_refused_in_the_form_and_at_a_run(page, pictures):
    def allow_only_qwen(model):
        if model != QWEN:
            raise UserError("Not offered.")

    page.tab.picker.check_allowed = allow_only_qwen
    page.add(*pictures)
    page.run()
    assert "Not offered." in choose(page, "judge", "estimate", judge="private")
    with pytest.raises(UserError, match="Not offered"):
        choose(page, "judge", "run", judge="private")
    with pytest.raises(UserError, match="no longer one of the columns"):
        choose(page, "reference", "run", reference="private")
    page.item.state.verdict_choices.judge = "private"  # as if it had been allowed when it was chosen
    assert "Not offered." in page.tab.start_batch(page.call())[page.tab._outcome]


def test_a_judge_does_not_start_on_a_cost_that_was_not_shown(page, pictures):
    page.add(*pictures[:2])
    page.run()
    assert "Run the judge" in choose(page, "judge", "run", judge=QWEN, cost="Free")
    assert not page.item.state.verdict_choices.judge
    page.add(pictures[2])
    assert "Run the batch first" in choose(page, "judge", "estimate", judge=QWEN)


def test_the_judges_form_says_if_the_judge_is_a_contestant(page, pictures):
    page.add(*pictures)
    page.run()
    warning = '<p class="warn">This model is also one of the columns'
    assert warning in choose(page, "judge", "estimate", judge=QWEN)
    assert warning not in choose(page, "judge", "estimate", judge=MOLMO)


def test_results_say_when_the_columns_have_changed_since(page, pictures):
    def is_noted():
        return "have changed since" in page.tab._draw_status(page.call())[page.tab._chosen]

    page.add(*pictures)
    assert not is_noted()
    page.run()
    assert not is_noted()
    page.pick("budget 0", "200")
    assert is_noted()
    page.run()
    assert not is_noted()


def test_only_a_running_batch_has_stop_and_a_mark_in_the_history(page, pictures, monkeypatch):
    def read_signs():
        (entry,) = build_dialog_value(page.history, page.item.owner, page.tab.settings, "", False)["entries"]
        return entry["is_running"], page.tab._draw_status(page.call())[page.tab._stop_button]["visible"]

    may_go_on = threading.Event()

    def load_slowly(self, request):
        may_go_on.wait(30)
        yield from ()

    monkeypatch.setattr(LoadedEngine, "load", load_slowly)
    page.add(*pictures)
    page.tab.start_batch(page.call())
    assert read_signs() == (True, True)
    may_go_on.set()
    page.outcome()
    assert read_signs() == (False, False)


def test_the_reference_outlasts_a_restart_and_holds_only_while_it_is_a_column(page, pictures, tmp_path):
    page.add(*pictures)
    page.pick("add 0")
    choose(page, "reference", "run", reference=Column(QWEN).spec)
    page.outcome()
    restarted = Page(tmp_path, page.item.id)
    assert offers.find_reference(restarted.item) == Column(QWEN).spec
    restarted.pick("budget 0", "200")
    assert offers.find_reference(restarted.item) is None


def test_a_guest_reads_nothing_of_the_servers_disk_in_the_history(tmp_path):
    page = Page(tmp_path, public=True)
    guests, owners = (build_dialog_value(page.history, owner, page.tab.settings, "", False) for owner in ("guest", ""))
    assert guests["keeping"] == "Kept on the server, for this browser alone, until you delete it."
    assert "GB" in owners["keeping"]
