import json
import os
import shutil
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from unittest.mock import Mock

import pytest

from tests.scripted_engine import MOLMO, QWEN, ScriptedEngine
from tests.support import CAT, COFFEE, DATA, EXAMPLES, conversation_of, talk, user
from vlmdemo.chat.column import Column
from vlmdemo.chat.history.draft import Attachment, Draft
from vlmdemo.chat.history.history import History
from vlmdemo.chat.history.item import Item
from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.engine.checkpoints import resolve_if_known
from vlmdemo.evals.batches.storage.results import ResultsFolder
from vlmdemo.ui.compare.transcript import ComparisonTranscript
from vlmdemo.ui.parts.transcript.transcript import Transcript


@pytest.fixture
def start(tmp_path):
    """Each call is a new start of the server, on the same data folder."""

    def start(**settings):
        settings = Settings(data_dir=str(tmp_path / "data"), **settings)
        return History(
            settings, tmp_path / "scratch", lambda owner, digest: tmp_path / "uploads" / digest, resolve_if_known
        )

    return start


def chat(history, text, *files, owner="", said="A cat."):
    item = history.add(Item("chat", owner, talk(conversation_of(QWEN), ScriptedEngine(said), user(text, *files))))
    history.save(item)
    return item


def titles(history, query="", owner=""):
    return [each.title for each in history.list_summaries(owner, query)]


def on_disk(tmp_path):
    return b"".join(path.read_bytes() for path in (tmp_path / "data").rglob("*") if path.is_file())


def test_an_item_is_whole_after_a_restart_and_its_upload_is_gone(start, tmp_path):
    history, upload = start(), shutil.copy(CAT, tmp_path / "größe.png")
    item = chat(history, "What \ud83d?", upload)
    with history.change_state(item):
        item.state.controls = {"temperature": "0."}
        item.keep_draft(Draft(id="a", text="And \ud83d", attachments=[Attachment.from_path(COFFEE)]))
    upload.unlink()
    again = start().get(item.id, "")
    exchange = again.conversation.get_exchange(0)
    assert again.state.model_dump() == item.state.model_dump()
    assert again.title == "What ?? · größe.png"
    assert exchange.answer.text == "A cat."
    assert [(path.name, path.read_bytes()) for path in again.paths] == [
        (COFFEE.name, COFFEE.read_bytes()),
        (upload.name, CAT.read_bytes()),
    ]
    assert exchange.visuals[0].layout == item.conversation.get_exchange(0).visuals[0].layout


def test_a_file_is_stored_once_and_goes_with_the_last_item_that_holds_it(start, tmp_path):
    history, files = start(), tmp_path / "data/history/files"
    first, second = chat(history, "My secret", CAT), chat(history, "Other", shutil.copy(CAT, tmp_path / "copy.png"))
    assert len(list(files.iterdir())) == 1
    history.delete(first.id, "")
    history.save(first)  # as an answer that was still running would
    assert len(list(files.iterdir())) == 1
    assert b"My secret" not in on_disk(tmp_path)
    assert titles(history) == [second.title]
    history.delete(second.id, "")
    assert list(files.iterdir()) == []
    assert history.get(second.id, "") is None
    assert titles(start()) == []


@pytest.mark.parametrize("settings", [{"login": (("a", "b"),)}, {"history": False}], ids=["stored", "in memory"])
def test_only_its_owner_finds_opens_or_deletes_an_item(start, settings):
    history = start(**settings)
    item = chat(history, "Mine", owner="a")
    assert history.get(item.id, "b") is None
    assert titles(history, owner="b") == []
    assert start(**settings).get(item.id, "b") is None
    history.delete(item.id, "b")
    assert history.get(item.id, "a") == item
    assert titles(history, owner="a") == ["Mine"]


@pytest.mark.parametrize("stored", [True, False])
def test_a_search_looks_at_names_questions_answers_and_files(start, stored):
    history = start(history=stored)
    first, _ = chat(history, "Straße?", CAT), chat(history, "Two", said="100% of a dog.")
    first.name = "Renamed"
    history.save(first, mark_used=False)
    assert titles(history) == ["Two", "Renamed"]
    found = [titles(history, query) for query in ("STRASSE", "chelsea renamed", "DOG", "%", "cat dog")]
    assert found == [["Renamed"], ["Renamed"], ["Two"], ["Two"], []]


def test_a_search_finds_earlier_models_the_system_prompt_and_the_draft(start):
    history = start()
    item = chat(history, "Hi")
    with history.change_state(item, with_conversation=True):
        item.conversation.columns[0] = Column(MOLMO)
    with history.change_state(item):
        item.state.controls = {"system": "Be brief."}
        item.keep_draft(Draft(id="a", text="Quokka?"))
    for query in ("qwen", "molmo", "brief", "quokka"):
        assert titles(start(), query) == ["Hi"]


def test_at_the_limit_nothing_is_deleted_and_storing_goes_on_once_there_is_room(start):
    history = start(history_gb=1.1 * COFFEE.stat().st_size / 1e9)
    chat(history, "Theirs", CAT, owner="b")
    old, new = chat(history, "Old", CAT), chat(history, "New", COFFEE)
    assert titles(start()) == ["Old · chelsea.png"]
    assert "no more room" in new.save_problem
    assert [each.is_unsaved for each in history.list_summaries("")] == [True, False]
    history.expire(-1)
    history.delete(old.id, "")
    assert new.save_problem == ""
    assert titles(start()) == ["New · coffee.png"]


def test_a_draft_is_listed_while_it_holds_something(start):
    history = start()
    item = history.add(Item("chat", "", conversation_of(QWEN)))
    for text, listed in (("Half a", ["Draft: Half a"]), ("", [])):
        with history.change_state(item):
            item.keep_draft(Draft(id="a", text=text))
        assert titles(start()) == listed


def test_two_servers_on_one_folder_keep_each_others_turns_and_deletions(start):
    first, second = start(), start()
    id = chat(first, "One").id
    held_by_second = second.get(id, "")
    for history, text in ((first, "Two"), (second, "Three"), (first, "Four")):
        item = history.get(id, "")
        talk(item.conversation, ScriptedEngine(), user(text))
        history.save(item)
    assert [each.text for each in start().get(id, "").conversation.questions] == ["One", "Two", "Three", "Four"]
    first.delete(id, "")
    with pytest.raises(UserError, match="deleted"), second.change_content(held_by_second):
        pass
    assert titles(start()) == []


def test_an_item_that_one_server_is_answering_is_refused_by_the_other(start):
    first, second = start(), start()
    item = chat(first, "One")
    with first.change_content(item):
        item.conversation.ask(user("Two"))
        first.save(item)
        other = second.get(item.id, "")
        assert "still writing" in other.conversation.get_exchange(1).error
        with pytest.raises(UserError, match="in use in another vlmdemo"), second.change_content(other):
            pass
        talk(item.conversation, ScriptedEngine())
    assert second.get(item.id, "").conversation.get_exchange(1).answer.text == "A cat."


def test_copying_a_large_file_does_not_hold_up_other_logins(start, monkeypatch):
    history, copying, may_end = start(), threading.Event(), threading.Event()
    chat(history, "Theirs", owner="b")

    def link_slowly(source, path):
        copying.set()
        may_end.wait(60)
        shutil.copy(source, path)

    monkeypatch.setattr(os, "link", link_slowly)
    with ThreadPoolExecutor() as pool:
        pool.submit(chat, history, "Large", CAT)
        copying.wait(60)
        other = pool.submit(lambda: (chat(history, "Next", owner="b"), titles(history, owner="b")))
        try:
            assert other.result(timeout=15)[1] == ["Next", "Theirs"]
        finally:
            may_end.set()


@pytest.fixture
def full_disk(monkeypatch):
    """Once it is called, SQLite can write no journal, which is how a full disk stops it."""

    class Full(sqlite3.Connection):
        def commit(self):
            if self.total_changes and self.execute("PRAGMA journal_mode").fetchone() != ("memory",):
                raise sqlite3.OperationalError("database or disk is full")
            super().commit()

        def __exit__(self, kind, *details):
            self.rollback() if kind else self.commit()

    return lambda: monkeypatch.setattr(sqlite3, "connect", partial(sqlite3.connect, factory=Full))


def test_on_a_full_disk_delete_works_and_what_is_not_stored_stays(start, full_disk):
    history = start()
    old = chat(history, "Old", CAT)
    full_disk()
    history.delete(old.id, "")
    new = chat(history, "New")
    assert "disk is full" in new.save_problem
    assert titles(history) == ["New"]


def test_a_delete_that_fails_leaves_the_item_whole(start, monkeypatch):
    history = start()
    item = chat(history, "One")
    talk(item.conversation, ScriptedEngine(), user("Not stored yet"))
    monkeypatch.setattr(history.store, "delete", Mock(side_effect=UserError("It cannot be written.")))
    with pytest.raises(UserError):
        history.delete(item.id, "")
    assert len(history.get(item.id, "").conversation) == 2


def test_a_read_only_folder_still_opens_and_says_why_it_stores_nothing(start, tmp_path, monkeypatch):
    shutil.copytree(DATA / "formats/history-1", tmp_path / "data/history")
    connect = sqlite3.connect
    monkeypatch.setattr(sqlite3, "connect", lambda path, **rest: connect(f"file:{path}?mode=ro", uri=True, **rest))
    history = start()
    (summary,) = history.list_summaries("", "a sign open")[-1:]
    assert history.get(summary.id, "").title == summary.title
    assert "readonly" in chat(history, "New").save_problem


def test_an_answer_that_a_crash_cut_short_says_so(start):
    history, conversation = start(), conversation_of(QWEN)
    conversation.ask(user("Hi"))
    item = history.add(Item("chat", "", conversation))
    for exchange, _ in conversation.run(ScriptedEngine("One two three.")):
        if exchange.answer.text == "One":
            history.save(item)
    cut = start().get(item.id, "").conversation.get_exchange(0)
    assert cut.answer.text == "One"
    assert "server stopped" in cut.error


def test_a_question_that_a_crash_left_unanswered_says_so(start):
    history, conversation = start(), conversation_of(QWEN)
    conversation.ask(user("Hi"))
    history.save(item := history.add(Item("chat", "", conversation)))
    assert "server stopped" in start().get(item.id, "").conversation.get_exchange(0).error


def test_a_batch_is_found_by_a_prompt_that_has_not_been_run(start):
    history = start()
    history.save(item := history.add(Item("batch", "", conversation_of(QWEN), files=[CAT])))
    with history.change_state(item):
        item.state.controls = {"prompts": "Quokka?"}
    assert titles(history, "quokka") == ["Quokka? · chelsea.png"]


@pytest.mark.parametrize("settings", [{"history": False}, {"host": "0.0.0.0"}, {"share": True}])
def test_switched_off_or_in_public_it_stays_in_memory_until_it_expires(start, tmp_path, settings):
    history = start(**settings)
    item = chat(history, "Hi", CAT, owner="someone")
    history.expire(60)
    assert history.get(item.id, "someone") == item
    assert (tmp_path / "data").exists() is False
    history.expire(0)
    assert history.get(item.id, "someone") is None


def test_a_folder_that_cannot_be_used_leaves_it_in_memory_and_says_why(start, tmp_path):
    chat(start(), "Hi")
    with closing(sqlite3.connect(tmp_path / "data/history/history.sqlite")) as database:
        database.execute("PRAGMA user_version = 99")
    before, history = on_disk(tmp_path), start()
    chat(history, "New")
    assert "newer vlmdemo" in history.open_problem
    assert titles(history) == ["New"]
    assert on_disk(tmp_path) == before


@pytest.mark.parametrize("file", [CAT, EXAMPLES / "ball.mp4", DATA / "inputs/two_pages.pdf"])
def test_an_item_whose_file_is_gone_opens_with_a_placeholder_and_is_whole_when_that_is_back(start, tmp_path, file):
    item = chat(start(), "Hi", file, said='A cat. {"point_2d": [5, 5]}')
    (kept,) = (tmp_path / "data/history/files").iterdir()
    kept.unlink()
    history = start()
    again = history.get(item.id, "")
    for view in (Transcript, ComparisonTranscript):
        shown = json.dumps(view(again).build_update())
        assert "A cat." in shown
        assert "The file is missing" in shown
        assert str(tmp_path) not in shown
    history.save(again)
    shutil.copy(file, kept)
    layouts = [visual.layout for visual in start().get(item.id, "").conversation.get_exchange(0).visuals]
    assert layouts == [visual.layout for visual in item.conversation.get_exchange(0).visuals]


def test_a_retry_under_way_does_not_cost_the_stored_answer(start):
    history = start()
    item = history.add(
        replace(chat(history, "Hi"), conversation=talk(conversation_of(MOLMO), ScriptedEngine(), user("Hi")), id="a")
    )
    item.conversation.retry()
    history.save(item)
    assert start().get("a", "").conversation.get_exchange(0).answer.text == "A cat."


def test_format_1_of_the_history(start, tmp_path):
    shutil.copytree(DATA / "formats/history-1", tmp_path / "data/history")
    history = start()
    items = {each.kind: history.get(each.id, "") for each in history.list_summaries("")}
    first = items["chat"].conversation.get_exchange(0)
    assert items["chat"].title == "A sign"
    assert items["chat"].unsent_drafts[0].text == "And"
    assert first.question.media[0].name == "sign.png"
    assert "open" in first.answer.text.lower()
    assert first.visuals[0].tokens == 64
    assert items["comparison"].state.round.secret is True
    assert len(items["comparison"].conversation.columns) == 2
    assert items["batch"].state.run.total == 2
    assert len(ResultsFolder(history.get_results_folder(items["batch"])).read_lines()) == 2


def test_version_1_is_upgraded_with_its_drafts_and_can_be_searched_by_them(start, tmp_path):
    shutil.copytree(DATA / "formats/history-1", tmp_path / "data/history")
    state = {"draft": "Quokka", "pages": "2", "parts": [["sign.png", "", None, [1, 2, 30, 40], None]], "system": "Hm"}
    (digest,) = (path.name for path in (tmp_path / "data/history/files").iterdir())
    with closing(sqlite3.connect(tmp_path / "data/history/history.sqlite")) as database, database:
        statement = "UPDATE states SET state = ?, files = ? WHERE item = (SELECT id FROM items WHERE kind = 'chat')"
        database.execute(statement, (json.dumps(state), json.dumps([[digest, "sign.png"]])))
    history = start()
    (summary,) = history.list_summaries("", "quokka")
    history.save(history.get(summary.id, ""))
    item = start().get(summary.id, "")
    (attachment,) = item.unsent_drafts[0].attachments
    assert item.state.controls == {"system": "Hm"}
    assert attachment.path.is_file()
    assert attachment.pages == "2"
    assert attachment.regions[0].box == (1, 2, 30, 40)


def test_format_2_of_the_history(start, tmp_path):
    shutil.copytree(DATA / "formats/history-2", tmp_path / "data/history")
    history = start()
    (summary,) = history.list_summaries("")
    item = history.get(summary.id, "")
    assert item.state.controls == {"system": "Be brief."}
    assert item.state.round.blind
    assert [(draft.text, draft.paths[0].name) for draft in item.unsent_drafts] == [("And this?", "thin.png")]
    assert item.conversation.undo().text == "Changed"
    item.conversation.undo()
    assert [[each.answer.text for each in thread] for thread in item.conversation.threads] == [["A cat."] * 2] * 3
