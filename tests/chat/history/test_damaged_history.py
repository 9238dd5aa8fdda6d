"""Damage to the history's database is reported, harms nothing else, and is never made worse."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from tempfile import mkdtemp

import pytest
from hypothesis import example, given, settings

from tests.damage import COPIES, HARMS, JSON_HARMS, assert_consistent, damage
from tests.scripted_engine import QWEN, ScriptedEngine
from tests.support import CAT, COFFEE, DATA, conversation_of, talk, user
from vlmdemo.chat.history.draft import Attachment, Draft
from vlmdemo.chat.history.history import History
from vlmdemo.chat.history.item import Item
from vlmdemo.chat.stored.writer import to_json
from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings

OWNER = ""
DATABASE = "history/history.sqlite"
# For each column that holds JSON: its table, and the column of that table that holds the item's id.
JSON_COLUMNS = {"conversation": ("items", "id"), "state": ("states", "item"), "files": ("states", "item")}


def open_history(folder):
    return History(
        Settings(data_dir=str(folder)),
        scratch_folder=folder / "scratch",
        get_restore_folder=lambda owner, digest: folder / "restored" / digest,
        find_checkpoint=lambda model: None,
    )


def add_chat(history, item_id, *files):
    conversation = talk(conversation_of(QWEN), ScriptedEngine(), user(f"Is this {item_id}?", *files))
    item = history.add(Item("chat", OWNER, conversation, id=item_id))
    item.keep_draft(Draft(id="draft", text="And this?", attachments=[Attachment.from_path(COFFEE)]))
    history.save(item)
    return item


def describe(item):
    """Return all that is stored of an item, in a form that can be compared."""
    file_contents = [path.read_bytes() for path in item.paths]
    return item.title, to_json(item.conversation), item.state.model_dump(), file_contents


def read_files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def dump_database(folder):
    with closing(sqlite3.connect(folder / DATABASE)) as database:
        database.text_factory = bytes
        return [database.execute(f"SELECT * FROM {table}").fetchall() for table in ("items", "states", "files")]


def make_folder(tmp_path_factory):
    return Path(mkdtemp(dir=tmp_path_factory.getbasetemp()))


@pytest.fixture(scope="module")
def two_chats(tmp_path_factory):
    """Return a data folder with the chats "damaged" and "intact", which have the same files."""
    folder = tmp_path_factory.mktemp("two-chats")
    history = open_history(folder)
    add_chat(history, "damaged", CAT)
    add_chat(history, "intact", CAT)
    return folder


def damage_cell(folder, column, item_id, harms):
    table, id_column = JSON_COLUMNS[column]
    with closing(sqlite3.connect(folder / DATABASE)) as database, database:
        (text,) = database.execute(f"SELECT {column} FROM {table} WHERE {id_column} = ?", (item_id,)).fetchone()
        damaged_text = damage(text.encode(), harms).decode(errors="replace")
        database.execute(f"UPDATE {table} SET {column} = ? WHERE {id_column} = ?", (damaged_text, item_id))


@pytest.mark.parametrize("column", JSON_COLUMNS)
@settings(max_examples=COPIES)
@given(JSON_HARMS)
@example([("cut", 1, b"")])
def test_a_damaged_item_stays_as_it_is_and_harms_no_other(tmp_path_factory, two_chats, column, harms):
    folder = make_folder(tmp_path_factory)
    shutil.copytree(two_chats / "history", folder / "history")
    intact_before = describe(open_history(folder).get("intact", OWNER))
    damage_cell(folder, column, "damaged", harms)
    rows_before = dump_database(folder)
    files_before = read_files(folder / "history/files")

    history = open_history(folder)
    assert history.open_problem == ""
    assert [summary.id for summary in history.list_summaries(OWNER)] == ["intact", "damaged"]
    assert [summary.id for summary in history.list_summaries(OWNER, "intact")] == ["intact"]
    try:
        item = history.get("damaged", OWNER)
    except UserError as error:
        assert "that chat" in str(error).lower()
    else:
        assert_consistent(item.conversation)
        assert item.title
    assert describe(history.get("intact", OWNER)) == intact_before
    assert dump_database(folder) == rows_before
    assert read_files(folder / "history/files") == files_before

    history.delete("damaged", OWNER)
    shutil.rmtree(folder / "restored")
    restarted = open_history(folder)
    assert [summary.id for summary in restarted.list_summaries(OWNER)] == ["intact"]
    assert describe(restarted.get("intact", OWNER)) == intact_before


@pytest.mark.parametrize("sample", ["history-1", "history-2"])
@settings(max_examples=COPIES)
@given(HARMS)
@example([("write", 0, b"x")])
def test_a_damaged_database_does_not_stop_the_start(tmp_path_factory, sample, harms):
    folder = make_folder(tmp_path_factory)
    shutil.copytree(DATA / "formats" / sample, folder / "history")
    damaged_content = damage((folder / DATABASE).read_bytes(), harms)
    (folder / DATABASE).write_bytes(damaged_content)
    files_before = read_files(folder / "history/files")

    history = open_history(folder)
    if history.store is None:
        assert history.open_problem.startswith("The history ")
    else:
        assert_items_open_or_are_refused(history)

    # The user can go on working. What is new is stored, or else it is kept in memory with a warning.
    item = add_chat(history, "new")
    assert history.get("new", OWNER) is item
    if history.store is None:
        assert [summary.id for summary in history.list_summaries(OWNER)] == ["new"]
        assert (folder / DATABASE).read_bytes() == damaged_content
        assert read_files(folder / "history/files") == files_before
    elif not item.save_problem:
        assert describe(open_history(folder).get("new", OWNER)) == describe(item)


def assert_items_open_or_are_refused(history):
    try:
        summaries = history.list_summaries(OWNER)
    except UserError as error:
        assert str(error).startswith("The history cannot be stored or read")
        return
    for summary in summaries:
        try:
            item = history.get(summary.id, OWNER)
        except UserError as error:
            assert str(error).startswith(("The history cannot be stored or read", f"That {summary.kind} "))
            continue
        if item is not None:
            assert item.kind == summary.kind
            assert_consistent(item.conversation)


@pytest.mark.parametrize(
    "statement", ["DELETE FROM files", "DROP TABLE files", "UPDATE files SET sha256 = 'x' || substr(sha256, 2)"]
)
def test_a_damaged_table_of_files_costs_no_attachment(tmp_path, statement):
    history = open_history(tmp_path)
    chat_before = describe(add_chat(history, "chat", CAT))
    batch_input = tmp_path / "input.png"
    batch_input.write_bytes(b"Only the batch has this file.")
    history.save(history.add(Item("batch", OWNER, conversation_of(QWEN), files=[batch_input], id="batch")))
    stored_files = tmp_path / "history/files"
    files_before = read_files(stored_files)
    assert len(files_before) == 3  # The question's, the draft's and the batch's.
    (stored_files / ("0" * 64)).write_bytes(b"No item has this file.")
    with closing(sqlite3.connect(tmp_path / DATABASE)) as database, database:
        database.execute(statement)

    restarted = open_history(tmp_path)
    assert read_files(stored_files) == files_before
    restarted.delete("batch", OWNER)
    assert len(read_files(stored_files)) == 2
    assert describe(restarted.get("chat", OWNER)) == chat_before
    restarted.delete("chat", OWNER)
    assert read_files(stored_files) == {}


@pytest.mark.parametrize("lose", [Path.unlink, lambda path: path.write_bytes(b"")], ids=["removed", "emptied"])
def test_the_files_of_a_lost_database_are_set_aside(tmp_path, caplog, lose):
    add_chat(open_history(tmp_path), "old", CAT)
    files_before = read_files(tmp_path / "history/files")
    lose(tmp_path / DATABASE)

    history = open_history(tmp_path)
    add_chat(history, "new", CAT)
    history.delete("new", OWNER)
    open_history(tmp_path)
    assert files_before.keys() <= {path.name for path in (tmp_path / "history").rglob("*")}
    assert read_files(tmp_path / "history/orphaned") == files_before
    assert caplog.text.count(str(tmp_path / "history/orphaned")) == 1
