import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace

import hypothesis
import pytest

from tests.media.test_damage import HARM, damaged, survives
from tests.scripted_engine import MOLMO, QWEN, ScriptedEngine
from tests.support import CAT, COFFEE, DATA, conversation_of, talk, user
from vlmdemo.batches.results import Results
from vlmdemo.checkpoints import find_nearby
from vlmdemo.errors import UserError
from vlmdemo.history.history import History
from vlmdemo.history.item import Item
from vlmdemo.history.store import Store
from vlmdemo.settings import Settings


@pytest.fixture
def start(tmp_path):
    """Each call is a new start of the server, on the same data folder."""

    def start(**settings):
        settings = Settings(data_dir=str(tmp_path / "data"), **settings)
        return History(settings, tmp_path / "scratch", lambda owner, digest: tmp_path / "uploads" / digest, find_nearby)

    return start


def chat(history, text, *files, owner="", said="A cat."):
    item = history.add(Item("chat", owner, talk(conversation_of(QWEN), ScriptedEngine(said), user(text, *files))))
    item.removed = history.save(item)
    return item


def titles(history, query="", owner=""):
    return [each.title for each in history.summaries(owner, query)]


def on_disk(tmp_path):
    return b"".join(path.read_bytes() for path in (tmp_path / "data").rglob("*") if path.is_file())


def test_an_item_is_whole_after_a_restart_and_its_upload_is_gone(start, tmp_path):
    history, upload = start(), shutil.copy(CAT, tmp_path / "größe.png")
    item = chat(history, "What \ud83d?", upload)
    item.state, item.files = {"temperature": "0.", "draft": "And"}, [COFFEE]
    history.save_controls(item)
    upload.unlink()
    again = start().get(item.id, "")
    exchange = again.conversation.exchange(0)
    assert (again.state, again.title, exchange.answer.text) == (item.state, "What ?? · größe.png", "A cat.")
    assert [(path.name, path.read_bytes()) for path in again.paths] == [
        (COFFEE.name, COFFEE.read_bytes()),
        (upload.name, CAT.read_bytes()),
    ]
    assert exchange.visuals[0].layout == item.conversation.exchange(0).visuals[0].layout


def test_a_file_is_stored_once_and_goes_with_the_last_item_that_holds_it(start, tmp_path):
    history, files = start(), tmp_path / "data/history/files"
    first, second = chat(history, "My secret", CAT), chat(history, "Other", shutil.copy(CAT, tmp_path / "copy.png"))
    assert len(list(files.iterdir())) == 1
    history.delete(first.id, "")
    history.save(first)  # as an answer that was still running would
    assert (len(list(files.iterdir())), b"secret" in on_disk(tmp_path), titles(history)) == (1, False, [second.title])
    history.delete(second.id, "")
    assert (list(files.iterdir()), history.get(second.id, ""), titles(start())) == ([], None, [])


@pytest.mark.parametrize("settings", [{"login": (("a", "b"),)}, {"history": False}], ids=["stored", "in memory"])
def test_only_its_owner_finds_opens_or_deletes_an_item(start, settings):
    history = start(**settings)
    item = chat(history, "Mine", owner="a")
    assert (history.get(item.id, "b"), titles(history, owner="b"), start(**settings).get(item.id, "b")) == (
        None,
        [],
        None,
    )
    history.delete(item.id, "b")
    assert (history.get(item.id, "a"), titles(history, owner="a")) == (item, ["Mine"])


@pytest.mark.parametrize("stored", [True, False])
def test_a_search_looks_at_names_questions_answers_and_files(start, stored):
    history = start(history=stored)
    first, _ = chat(history, "Straße?", CAT), chat(history, "Two", said="100% of a dog.")
    first.name = "Renamed"
    history.save(first, used=False)
    assert titles(history) == ["Two", "Renamed"]
    found = [titles(history, query) for query in ("STRASSE", "chelsea renamed", "DOG", "%", "cat dog")]
    assert found == [["Renamed"], ["Renamed"], ["Two"], ["Two"], []]


def test_above_the_limit_the_oldest_go_and_are_named(start):
    history = start(history_gb=1.1 * COFFEE.stat().st_size / 1e9)
    chat(history, "Theirs", CAT, owner="b")
    assert [chat(history, *asked).removed for asked in (("Old", CAT), ("Text",), ("New", COFFEE))] == [
        [],
        [],
        ["Old · chelsea.png"],
    ]
    assert (len(titles(history)), len(titles(history, owner="b"))) == (2, 1)


def test_a_full_history_is_not_added_up_again_for_each_entry_that_stays(start, monkeypatch):
    history, sums, used_bytes = start(), [], Store.used_bytes
    for number in range(30):
        chat(history, f"Chat {number:02}")
    full = start(history_gb=(history.store.used_bytes("") + 500) / 1e9)
    monkeypatch.setattr(Store, "used_bytes", lambda *given: sums.append(given) or used_bytes(*given))
    assert (chat(full, "Chat 30").removed, len(sums)) == (["Chat 00"], 3)


def test_an_entry_over_the_limit_by_itself_costs_no_other_but_the_last_such(start):
    history = start(history_gb=0.5 * CAT.stat().st_size / 1e9)
    removed = [chat(history, *asked).removed for asked in (("One",), ("Large", CAT), ("Two",), ("Next", COFFEE))]
    assert (removed, len(titles(history))) == ([[], [], [], ["Large · chelsea.png"]], 3)


def test_a_question_that_a_crash_left_unanswered_says_so(start):
    history, conversation = start(), conversation_of(QWEN)
    conversation.ask(user("Hi"))
    history.save(item := history.add(Item("chat", "", conversation)))
    assert "server stopped" in start().get(item.id, "").conversation.exchange(0).error


def test_a_batch_is_found_by_a_prompt_that_has_not_been_run(start):
    history = start()
    history.save(item := history.add(Item("batch", "", conversation_of(QWEN), files=[CAT])))
    item.state["prompts"] = "Quokka?"
    history.save_controls(item)
    assert titles(history, "quokka") == ["Quokka? · chelsea.png"]


@pytest.mark.parametrize("settings", [{"history": False}, {"host": "0.0.0.0"}, {"share": True}])
def test_switched_off_or_in_public_it_stays_in_memory_until_it_expires(start, tmp_path, settings):
    history = start(**settings)
    item = chat(history, "Hi", CAT, owner="someone")
    history.expire(60)
    assert (history.get(item.id, "someone"), (tmp_path / "data").exists()) == (item, False)
    history.expire(0)
    assert history.get(item.id, "someone") is None


def test_a_folder_that_cannot_be_used_leaves_it_in_memory_and_says_why(start, tmp_path):
    chat(start(), "Hi")
    with closing(sqlite3.connect(tmp_path / "data/history/history.sqlite")) as database:
        database.execute("PRAGMA user_version = 99")
    before, history = on_disk(tmp_path), start()
    chat(history, "New")
    assert ("newer vlmdemo" in history.problem, titles(history), on_disk(tmp_path)) == (True, ["New"], before)


def test_an_item_whose_file_is_gone_is_named_as_damaged(start, tmp_path):
    item = chat(start(), "Hi", CAT)
    next((tmp_path / "data/history/files").iterdir()).unlink()
    with pytest.raises(UserError, match="That chat is damaged"):
        start().get(item.id, "")


def test_a_retry_under_way_does_not_cost_the_stored_answer(start):
    history = start()
    item = history.add(
        replace(chat(history, "Hi"), conversation=talk(conversation_of(MOLMO), ScriptedEngine(), user("Hi")), id="a")
    )
    item.conversation.retry()
    history.save(item)
    assert start().get("a", "").conversation.exchange(0).answer.text == "A cat."


def test_format_1_of_the_history(start, tmp_path):
    shutil.copytree(DATA / "formats/history-1", tmp_path / "data/history")
    history = start()
    items = {each.kind: history.get(each.id, "") for each in history.summaries("")}
    first = items["chat"].conversation.exchange(0)
    assert (items["chat"].title, items["chat"].state["draft"], first.question.media[0].name) == (
        "A sign",
        "And",
        "sign.png",
    )
    assert ("open" in first.answer.text.lower(), first.visuals[0].tokens) == (True, 64)
    assert (items["comparison"].state["secret"], len(items["comparison"].conversation.columns)) == (True, 2)
    assert (items["batch"].state["run"]["total"], len(Results(history.results(items["batch"])).lines())) == (2, 2)


@hypothesis.settings(max_examples=20, suppress_health_check=list(hypothesis.HealthCheck))
@hypothesis.given(hypothesis.strategies.lists(HARM, min_size=1, max_size=3))
def test_a_damaged_history_does_not_stop_the_start(start, tmp_path, harms):
    shutil.rmtree(folder := tmp_path / "data/history", ignore_errors=True)
    path = shutil.copytree(DATA / "formats/history-1", folder) / "history.sqlite"
    path.write_bytes(damaged(path.read_bytes(), harms))
    history = start()
    assert survives(lambda: [history.get(each.id, "") for each in history.summaries("")])
