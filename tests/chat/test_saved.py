"""Saved conversations, and a sample of every released format."""

import json
import shlex
import shutil
import sqlite3
import zipfile
from contextlib import closing
from dataclasses import fields, replace

import pytest

from tests.option_values import OPTION_VALUES, make_column
from tests.scripted_engine import QWEN, ScriptedEngine
from tests.support import CAT, COFFEE, DATA, EXAMPLES, SMOLVLM, conversation_of, talk, user
from vlmdemo.chat import saved
from vlmdemo.chat.column import Column
from vlmdemo.chat.conversation import Conversation
from vlmdemo.chat.export.command import make_command
from vlmdemo.chat.extraction import extract_fields
from vlmdemo.cli import main
from vlmdemo.core.errors import UserError
from vlmdemo.core.notes import Note
from vlmdemo.core.options import Options
from vlmdemo.core.settings import Settings
from vlmdemo.engine.answer import Answer, Closer, Token
from vlmdemo.engine.checkpoints import resolve_if_known, use_entries
from vlmdemo.engine.engine import Engine
from vlmdemo.evals.arena.ratings import compute_ratings
from vlmdemo.evals.arena.votes import VoteStore
from vlmdemo.evals.batches.storage.results import ResultsFolder
from vlmdemo.ui.parts.reply.answer_view import AnswerView, change_view, get_view
from vlmdemo.ui.parts.reply.reply import render_reply

SAMPLES = DATA / "formats" / "1"
SHARED = Options(max_new_tokens=6, system="Be brief.")


def converse(engine, columns, *questions):
    return talk(Conversation(columns, SHARED), engine, *questions)


@pytest.fixture
def conversation(engine, tiny_model):
    columns = [Column(tiny_model("qwen3_vl"), True, temperature=1.0, pruning=0.5), Column("not-a-model")]
    questions = (
        user("<b>猫?", EXAMPLES / "ball.mp4", DATA / "inputs/two_pages.pdf"),
        replace(user("cups", COFFEE), task="point"),
    )
    return converse(engine, columns, *questions)


def stored(conversation, path):
    with path.open("wb") as file:
        saved.write(conversation, file)
    return path


def opened(path, tmp_path, find=resolve_if_known):
    return saved.read(path, tmp_path / "media", Settings(), find)


def without_paths(answer):
    if not answer.started:
        return answer
    visuals = [(each.media.digest, each.layout, each.released_tokens, each.pruning) for each in answer.started.visuals]
    closer = answer.closer and replace(answer.closer, answers=[without_paths(look) for look in answer.closer.answers])
    return replace(answer, started=replace(answer.started, visuals=visuals), closer=closer)


def list_defaulted_fields(instance):
    return [field.name for field in fields(instance) if getattr(instance, field.name) == field.default]


@pytest.fixture
def conversation_with_every_field():
    """A chat in which no field of the column, the options, the first event, the token or the closer look is unset."""
    column = replace(make_column(OPTION_VALUES), four_bit=True)
    question = replace(user("What?", EXAMPLES / "ball.mp4", CAT), task="describe")
    chat = talk(Conversation([column], Options(**OPTION_VALUES)), ScriptedEngine(), question)
    exchange = chat.get_exchange(0)
    started = replace(
        exchange.answer.started,
        reasoning_open=True,
        notes=(Note("settings", "A note."),),
        reused_tokens=3,
        prompt="As sent",
        kept=(b"\x01\x00", None),
        revision="abc",
        source="owner/name",
        device="CPU",
        versions=(("torch", "2"),),
        answer_tokens=5,
        cost=0.25,
        settings_file="mine.toml",
        mark_format="gemini",
    )
    token = Token(7, "cat", 1.5, 0.75, (("dog", 0.25),), "s")
    first_look = Answer(started=started, tokens=[token], finish="length")
    on_region = replace(first_look, started=replace(started, visuals=started.visuals[-1:], kept=(None,)))
    closer = Closer((first_look, on_region), 1, 1, True)
    exchange.answer = replace(on_region, closer=closer)
    exchange.error = "It broke."
    for instance in (column, chat.shared, exchange.request.options, started, token, closer):
        assert list_defaulted_fields(instance) == []
    return chat


def test_a_conversation_of_a_model_opens_whole(conversation, tmp_path):
    assert conversation.shared == SHARED
    assert_opens_whole(conversation, tmp_path)


def test_a_conversation_with_every_field_set_opens_whole(conversation_with_every_field, tmp_path):
    assert_opens_whole(conversation_with_every_field, tmp_path)


def assert_opens_whole(conversation, tmp_path):
    again = opened(stored(conversation, tmp_path / "a.vlmdemo"), tmp_path)
    assert again.columns == conversation.columns
    assert again.shared == conversation.shared
    for before, after in zip(*(sum(each.threads, []) for each in (conversation, again)), strict=True):  # noqa: RUF017
        assert after.error == before.error
        assert after.request.model == before.request.model
        assert after.request.four_bit == before.request.four_bit
        assert after.request.options == before.request.options
        assert without_paths(after.answer) == without_paths(before.answer)
        assert [(turn.text, turn.task) for turn in after.request.turns] == [
            (t.text, t.task) for t in before.request.turns
        ]
        assert [(m.name, m.digest) for m in after.request.media] == [(m.name, m.digest) for m in before.request.media]


def test_it_opens_where_its_model_is_not(conversation, tmp_path):
    (first, _), _ = opened(stored(conversation, tmp_path / "a.vlmdemo"), tmp_path, lambda model: None).threads
    assert first.family.name == "Qwen3-VL"
    assert len(first.visuals) == 3
    assert [each.layout for each in first.visuals] == [each.layout for each in conversation.threads[0][0].visuals]


def test_format_1_shows_no_tiles_of_another_model_in_place_of_its_own(tmp_path):
    for find in (lambda model: None, lambda model: resolve_if_known("HuggingFaceM4/Idefics3-8B-Llama3")):
        (first,), _ = opened(SAMPLES / "comparison.vlmdemo", tmp_path, find).threads
        assert [each.tokens for each in first.visuals] == [0]
        assert first.answer.started.notes[-1].kind == "no_layout"


def test_what_undo_brings_back_after_a_failed_edit_is_saved(tmp_path):
    chat = talk(conversation_of(QWEN), ScriptedEngine(), user("One"), user("Two", CAT))
    chat.edit(0, user("Changed"))
    again = opened(stored(talk(chat, ScriptedEngine(failing=[QWEN])), tmp_path / "a.vlmdemo"), tmp_path)
    assert again.undo().text == "Changed"
    assert [(each.question.text, each.answer.text) for each in again.threads[0]] == [
        ("One", "A cat."),
        ("Two", "A cat."),
    ]
    assert again.media[0].path.read_bytes() == CAT.read_bytes()


def test_a_saved_file_lacks_what_was_edited_away_or_removed(tmp_path):
    comparison = talk(conversation_of(QWEN, QWEN, QWEN), ScriptedEngine(), user("One"), user("Secret", CAT))
    comparison.remove_column(2)
    comparison.edit(0, user("Changed"))
    with zipfile.ZipFile(stored(talk(comparison, ScriptedEngine()), tmp_path / "a.vlmdemo")) as archive:
        assert archive.namelist() == ["conversation.json"]
        assert b"Secret" not in archive.read("conversation.json")


@pytest.mark.parametrize("version", ["2", "3"])
def test_formats_2_and_3_of_an_edit_that_failed(tmp_path, version):
    chat = opened(SAMPLES.with_name(version) / "failed_edit.vlmdemo", tmp_path)
    assert chat.undo().text == "Changed"
    assert [question.text for question in chat.questions] == ["One", "Two"]
    assert chat.get_exchange(1).answer.text == "A cat."
    assert chat.get_exchange(1).visuals[0].media.name == "thin.png"


def test_attention_goes_by_the_budget_that_an_answer_had_on_another_device(engine, tiny_model, tmp_path):
    chat = converse(
        engine, [Column(tiny_model("qwen3_vl"), budget="released")], user("What?", EXAMPLES / "invoice.png")
    )
    first = chat.get_exchange(0)
    first.request = replace(first.request, options=SHARED)  # on a GPU, auto is the released setting
    again = opened(stored(chat, tmp_path / "a.vlmdemo"), tmp_path)
    list(change_view(again.get_exchange(0), AnswerView("attention", 1), engine, ""))
    assert len(get_view(again.get_exchange(0)).attention.weights[0]) == first.visuals[0].tokens > 256
    assert "of it is on visual tokens" in render_reply(again, 0, 0)["guide"]


def test_the_command_for_a_model_from_a_settings_file_names_that(tiny_model, listing, capsys):
    settings = listing({"name": "mine", "id": tiny_model("isaac")})
    (thread,) = converse(Engine(settings), [Column("mine")], user("Hi")).threads
    use_entries(())
    assert main([*shlex.split(make_command(thread))[1:], "--device=cpu", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["text"] == thread[0].answer.text


def test_repeat_gives_the_saved_text(conversation, tmp_path, capsys):
    assert make_command(conversation.threads[0]) is None  # a file came with the second question
    path = stored(conversation, tmp_path / "a.vlmdemo")
    assert main(["ask", "--repeat", str(path), "--column", "1", "--device", "cpu", "--json"]) == 0
    line = json.loads(capsys.readouterr().out)
    assert line["same_text"] is True
    assert line["token_ids"] == [each.id for each in conversation.threads[0][1].answer.tokens]
    assert main(["ask", "--repeat", str(path), "--turn", "3"]) == 1
    assert "no turn 3; it has 2" in capsys.readouterr().err


def test_a_follow_ups_command_repeats_it(engine, tiny_model, capsys, monkeypatch):
    (thread,) = converse(engine, [Column(tiny_model("isaac"), budget=100)], user("One's", CAT), user("--two")).threads
    monkeypatch.chdir(EXAMPLES)
    assert main([*shlex.split(make_command(thread))[1:], "--device=cpu", "--json"]) == 0
    assert [json.loads(line)["text"] for line in capsys.readouterr().out.splitlines()] == [
        e.answer.text for e in thread
    ]


def edited(tmp_path, change):
    with zipfile.ZipFile(SAMPLES / "chat.vlmdemo") as sample, zipfile.ZipFile(tmp_path / "b.vlmdemo", "w") as copy:
        for name in sample.namelist():
            copy.writestr(name, change(name, sample.read(name)))
    return tmp_path / "b.vlmdemo"


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda name, content: content.replace(b'"version":1', b'"version":99'), "newer vlmdemo"),
        (lambda name, content: content.replace(b'"finish":"', b'"finish":"x'), "damaged .*finish"),
        (lambda name, content: content + b" " * name.startswith("media"), "has changed"),
        (lambda name, content: content[:50], "damaged"),
    ],
)
def test_a_damaged_or_newer_file_is_named(tmp_path, change, said):
    with pytest.raises(UserError, match=f"^b.vlmdemo .*{said}"):
        opened(edited(tmp_path, change), tmp_path)


def test_a_name_in_a_file_cannot_lead_out_of_its_folder(tmp_path):
    path = edited(tmp_path, lambda name, content: content.replace(b'"name":"', b'"name":"../../'))
    assert opened(path, tmp_path).threads[0][0].question.media[0].path.parents[1] == tmp_path / "media"


@pytest.mark.parametrize("keep", [False, True])
def test_a_vote_stores_prompts_and_media_only_if_the_owner_asks(engine, tiny_model, tmp_path, keep):
    columns = [Column(tiny_model(name)) for name in ("isaac", "molmo2")]
    votes = VoteStore(Settings(data_dir=str(tmp_path / "data"), keep_prompts=keep))
    votes.add(converse(engine, columns, user("My secret", CAT)), "better", 1)
    (vote,) = map(json.loads, votes.to_jsonl().splitlines())
    assert vote["version"] == 1
    assert vote["columns"][vote["winner"]]["model"] == tiny_model("molmo2")
    assert not any(text in (votes.folder / "votes.sqlite").read_bytes() for text in (b"secret", b"brief", b"chelsea"))
    kept = [opened(path, tmp_path).threads[0][0].question.text for path in votes.folder.glob("*/*")]
    assert kept == ["My secret"] * keep


def test_format_1_of_a_chat_and_a_comparison(tmp_path):
    chat, comparison = (opened(SAMPLES / f"{kind}.vlmdemo", tmp_path) for kind in ("chat", "comparison"))
    ((first, second),) = chat.threads
    assert first.question.media[0].name == "board.mp4"
    assert second.question.text == "What colour is it?"
    assert first.answer.started.model == SMOLVLM
    assert first.answer.started.visual_tokens == first.visuals[0].tokens
    assert "yellow" in second.answer.text.lower()
    assert [column.four_bit for column in comparison.columns] == [False, True]
    assert [thread[0].answer.started.precision for thread in comparison.threads] == ["float32", "4bit-int4"]


def test_format_2_of_a_comparison(tmp_path):
    comparison = opened(SAMPLES.with_name("2") / "comparison.vlmdemo", tmp_path)
    (looping,), (sampled,) = comparison.threads
    assert comparison.shared == Options()
    assert comparison.columns[1].top_k == 20
    assert looping.answer.finish == "repeat"
    assert looping.answer.started.options.max_new_tokens == 1024
    assert "--presence-penalty=1.5 --temperature=0.7 --top-p=0.8 --top-k=20 --seed=1" in make_command([sampled])


def test_format_2_of_a_region_a_closer_look_and_fields(tmp_path):
    chat = opened(SAMPLES.with_name("2") / "closer.vlmdemo", tmp_path)
    exchange, (column,) = chat.get_exchange(0), chat.columns
    assert column.prompt == "{prompt} Be brief."
    assert column.system == "You know animals."
    assert chat.shared.fields == "animal"
    assert exchange.question.media[0].box == (20, 10, 200, 140)
    assert len(exchange.answer.closer.answers) == 3
    assert [each[:2] for each in extract_fields(exchange.answer)] == [("animal", "cat")]


def test_format_1_of_votes(tmp_path):
    shutil.copy(SAMPLES / "votes.sqlite", tmp_path)
    votes = VoteStore(Settings(data_dir=str(tmp_path)))
    assert [(each.wins, each.ties) for each in compute_ratings(votes.read_all())] == [(1, 1), (0, 1)]
    with closing(sqlite3.connect(tmp_path / "votes.sqlite")) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(UserError, match="newer vlmdemo"):
        votes.read_all()


def test_format_1_of_batch_results_resumes(tmp_path, fake_hub, capsys):
    shutil.copy(SAMPLES / "results.jsonl", tmp_path)
    table = tmp_path / "table.csv"
    table.write_text("file,prompt,expected\ninvoice-1.png,What is the invoice number?,91644")
    shutil.copy(EXAMPLES / "batch/invoice-1.png", tmp_path)
    flags = "--model", SMOLVLM, "--budget", "64", "--device", "cpu", "--json"
    assert main(["batch", str(table), "--out", str(tmp_path), *flags]) == 0
    assert capsys.readouterr().out == ""
    (stored,), (line,) = ResultsFolder(SAMPLES).read_lines(), ResultsFolder(tmp_path).read_lines()
    kept = {name: value for name, value in stored.items() if name not in ("exact", "contains", "anls")}
    score = {"correct": stored["contains"], "unsure": False, "given": line["given"], "rule": "number"}
    assert line == kept | {"version": 2} | score


@pytest.mark.parametrize(("name", "correction"), [("gemini-2.5-pro", None), ("unheard-of", "yxyx/1000")])
def test_an_answer_keeps_its_box_format_where_its_model_is_unknown(tmp_path, listing, fake_server, name, correction):
    listing(fake_server.entry(name))
    chat = Conversation([Column("far")])
    talk(chat, ScriptedEngine('[{"box_2d": [500, 0, 1000, 1000]}]'), user("Where?", CAT))
    chat.correct_box_format(0, 0, correction)
    path = stored(chat, tmp_path / "chat.vlmdemo")
    listing()
    again = opened(path, tmp_path, find=lambda model: None)
    assert [mark.points for mark in again.get_exchange(0).marks] == [((0, 150), (451, 300))]
    assert again.columns[0].box_format == correction
    assert again.columns[0].with_model(QWEN).box_format is None
