"""The task "markdown": page by page, with Stop, Resume and Undo, and through each front end."""

import json
from dataclasses import replace

import pytest
from PIL import Image

import vlmdemo
from tests.scripted_engine import MOLMO, QWEN, ScriptedEngine
from tests.support import CAT, conversation_of, talk, user
from vlmdemo.api import python
from vlmdemo.chat.export.command import make_command
from vlmdemo.chat.stored.reader import from_json
from vlmdemo.chat.stored.writer import to_json
from vlmdemo.cli import ask, main
from vlmdemo.core.errors import UserError
from vlmdemo.core.options import Options
from vlmdemo.core.settings import Settings
from vlmdemo.engine import engine as engine_module
from vlmdemo.engine.answer import Finished, Token
from vlmdemo.engine.checkpoints import resolve, resolve_if_known
from vlmdemo.engine.repetition import stop_at_repetition
from vlmdemo.families.page_prompts import PLAIN_PAGE_PROMPT, choose_page_prompt
from vlmdemo.families.request import Request

DOCLING = "ibm-granite/granite-docling-258M"
PAGE = "<doctag><text><loc_50><loc_50><loc_250><loc_100>Rent is due monthly</text></doctag>"


@pytest.fixture
def document(tmp_path):
    first, *others = (Image.new("RGB", (200, 300), (shade, 255, 255)) for shade in range(0, 250, 50))
    first.save(tmp_path / "lease.pdf", save_all=True, append_images=others)
    return tmp_path / "lease.pdf"


def to_markdown(*paths):
    return replace(user("", *paths), task="markdown")


def stop_on_page(conversation, engine, page):
    running = conversation.run(engine)
    next(step for step in running if isinstance(step.event, Token) and step.exchange.question.page_index == page - 1)
    running.close()


def reopen(conversation, document):
    return from_json(to_json(conversation), lambda file: document, Settings(), resolve_if_known)


def test_each_page_is_sent_alone_and_a_follow_up_gets_the_markdown(document):
    engine = ScriptedEngine(PAGE)
    conversation = talk(conversation_of(DOCLING), engine, user("Hi"), to_markdown(document), user("When?"))
    _, *pages, follow_up = engine.requests
    assert [[media.page for media in request.media] for request in pages] == [[1], [2], [3], [4], [5]]
    assert {len(request.turns) for request in pages} == {1}
    assert not follow_up.media
    assert follow_up.turns[-2].text.count("Rent is due monthly") == 5
    assert "<loc_" not in follow_up.turns[-2].text
    assert [each.request for each in reopen(conversation, document).threads[0]] == engine.requests


def test_a_stopped_conversion_says_so_and_resumes_after_a_restart(document):
    conversation = conversation_of(DOCLING)
    conversation.ask(to_markdown(document))
    stop_on_page(conversation, ScriptedEngine(PAGE), 3)
    markdown = conversation.get_conversion(0).markdown
    assert (markdown.count("it was stopped"), markdown.count("was not converted")) == (1, 2)

    conversation, engine = reopen(conversation, document), ScriptedEngine(PAGE)
    talk(conversation, engine, user("When?"))
    assert len(engine.requests) == 1  # The question does not wait for the other pages.
    conversation.resume_conversion(0)
    talk(conversation, engine)
    assert [request.media[0].page for request in engine.requests[1:]] == [3, 4, 5]
    assert {page.answer.text for page in conversation.get_conversion(4).pages} == {PAGE}
    with pytest.raises(UserError, match="no pages left"):
        conversation.resume_conversion(0)


def test_a_conversion_that_was_under_way_when_stored_waits_for_resume(document):
    conversation = conversation_of(DOCLING)
    conversation.ask(to_markdown(document))
    running = conversation.run(ScriptedEngine(PAGE))
    next(step for step in running if isinstance(step.event, Finished))
    restored = reopen(conversation, document)
    assert restored.mark_interrupted("The server was restarted.")
    assert [page.answer.finish for page in restored.threads[0]] == ["stop", *["stopped"] * 4]


def test_undo_retry_and_edit_take_the_whole_message(document):
    question = to_markdown(document)
    conversation = talk(conversation_of(DOCLING, QWEN), ScriptedEngine(PAGE), user("Hi"), question)
    before = conversation.get_conversion(1).markdown
    conversation.retry()
    talk(conversation, ScriptedEngine("Other"))
    assert conversation.get_conversion(1, column=1).markdown.count("Other") == 5
    conversation = reopen(conversation, document)
    assert conversation.undo() is None
    conversation.edit(3, question.with_text("In French"))
    assert [turn.text for turn in conversation.questions] == ["Hi", *["In French"] * 5]
    assert conversation.undo() == question.with_text("In French")
    assert conversation.get_conversion(1).markdown == before
    assert conversation.undo() == question
    assert len(conversation) == 1


def test_one_model_does_all_its_pages_first_and_one_that_keeps_failing_gives_up(document):
    engine = ScriptedEngine(PAGE, failing=[MOLMO])
    talk(conversation_of(MOLMO, DOCLING), engine, to_markdown(document))
    assert [request.model for request in engine.requests] == [MOLMO] * 3 + [DOCLING] * 5


def test_without_files_it_converts_the_latest_and_it_refuses_a_clip(document, clip_path):
    conversation = talk(conversation_of(DOCLING), ScriptedEngine(PAGE), user("Hi", document), to_markdown())
    assert len(conversation.get_conversion(1).pages) == 5
    assert "--task=markdown" in make_command(conversation.threads[0])
    with pytest.raises(UserError, match="is a video"):
        conversation.ask(to_markdown(CAT, clip_path))
    assert len(conversation) == 6


def test_python_gives_one_record(document, monkeypatch):
    monkeypatch.setattr(python, "_get_engine", lambda: ScriptedEngine(PAGE))
    chat = vlmdemo.Chat(DOCLING)
    streamed = "".join(chat.stream("", document, task="markdown", pages="2-4"))
    (record,) = chat.answers
    assert record["markdown"] == streamed
    assert streamed.count("Rent is due monthly") == 3
    assert [(mark["input"], mark["label"]) for mark in record["marks"]] == [(0, "text"), (1, "text"), (2, "text")]
    assert [page["page"] for page in record["pages"]] == [2, 3, 4]
    (cut,) = vlmdemo.side_by_side("", document, columns=[DOCLING], task="markdown", max_new_tokens=2)
    assert (cut["finish"], cut["answer_tokens"], cut["markdown"].count("length limit")) == ("length", 10, 5)


def test_the_command_prints_only_markdown_and_keeps_it_after_ctrl_c(document, monkeypatch, capsys):
    engine = ScriptedEngine(PAGE)
    monkeypatch.setattr(ask, "_start_engine", lambda settings: engine)
    command = ["ask", "--task", "markdown", str(document), "--model", DOCLING]
    assert main([*command, "--json"]) == 0
    markdown = json.loads(capsys.readouterr().out)["markdown"]
    assert main(command) == 0
    printed = capsys.readouterr()
    assert printed.out == markdown
    assert "Page 3 of 5" in printed.err

    def interrupt_on_page_3(request, answer=engine.answer):
        if request.media[0].page == 3:
            raise KeyboardInterrupt
        return answer(request)

    monkeypatch.setattr(engine, "answer", interrupt_on_page_3)
    assert main(command) == 130
    printed = capsys.readouterr()
    assert (printed.out.count("Rent is due monthly"), printed.out.count("was not converted")) == (2, 3)
    assert "--pages 3-5" in printed.err


def test_ask_warns_of_a_shrunk_picture(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(ask, "_start_engine", lambda settings: ScriptedEngine())
    Image.new("RGB", (2000, 2000)).save(tmp_path / "scan.png")
    assert main(["ask", "What?", str(tmp_path / "scan.png"), "--model", DOCLING, "--budget", "64"]) == 0
    assert "small text will be lost" in capsys.readouterr().err


def test_each_model_gets_its_own_prompt():
    (turn,), _ = resolve(DOCLING).phrase_tasks([to_markdown(CAT)], "")
    assert turn.text == "Convert this page to docling."
    assert choose_page_prompt(["my-model", "qwen3_vl"]) == "qwenvl html"
    assert "data-bbox" in choose_page_prompt(["chandra", "qwen3_vl"])
    assert choose_page_prompt(["gemma-3-4b-it", "gemma3"]) == PLAIN_PAGE_PROMPT


def test_equal_rows_of_a_doctags_table_are_no_loop():
    tokens = (Token(0, text, 0.0) for text in ["<fcel>", "n/a", "<ecel>", "<ecel>", "<nl>"] * 100)
    assert Finished("repeat") not in list(stop_at_repetition(tokens))


def test_auto_is_the_models_default_for_reading_within_context_and_memory(engine, document, monkeypatch):
    def choose(*turns, **options):
        return engine.choose_budget(Request(DOCLING, turns, Options(**options)), resolve(DOCLING))

    assert choose(user("What?", CAT)) == ("auto", ())
    assert choose(to_markdown(CAT), budget=64) == (64, ())
    assert choose(to_markdown(CAT)) == choose(user("", CAT), fields="total") == ("released", ())
    budget, (note,) = choose(replace(user("", document, document), task="read"))
    assert 320 <= budget < 832
    assert "context" in note.text
    monkeypatch.setattr(engine_module, "count_tokens_that_fit", lambda *arguments: 600)
    budget, (note,) = choose(to_markdown(CAT))
    assert 64 < budget < 832
    assert "memory" in note.text
    assert vlmdemo.inspect(CAT, model=DOCLING, task="read")[0]["budget"] == "released"


def test_the_engine_sends_a_page_at_the_models_default(engine, tiny_model):
    conversation = talk(conversation_of(tiny_model("qwen3_vl"), max_new_tokens=2), engine, to_markdown(CAT))
    started = conversation.threads[0][0].answer.started
    assert started.budget is None
    assert "qwenvl html" in started.prompt
