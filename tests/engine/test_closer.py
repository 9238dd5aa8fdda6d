"""A closer look, regions and trimming, from the question to the saved file."""

import json
import shlex
from dataclasses import replace

import pytest
from PIL import Image

from tests import tiny
from tests.chat.test_saved import opened, stored
from tests.scripted_engine import QWEN, ScriptedEngine
from tests.support import (
    CAT,
    COFFEE,
    DATA,
    EXAMPLES,
    SMOLVLM,
    ask,
    assistant,
    collect,
    conversation_of,
    picture_of,
    talk,
    token_ids,
    user,
)
from vlmdemo.chat.export.command import make_command
from vlmdemo.chat.record import make_answer_record
from vlmdemo.cli import main
from vlmdemo.engine.answer import Answer, Closer, Token
from vlmdemo.engine.closer import find_peak_regions, pick_best_answer, restrict_to_region
from vlmdemo.families.catalog import ONE_OF_EACH_FAMILY, find_release
from vlmdemo.families.plan import plan
from vlmdemo.families.request import Turn
from vlmdemo.media import Region, cut_region, open_media
from vlmdemo.ui.parts.reply.closer_view import render_closer_look
from vlmdemo.views.answer_layers import build_marks_file
from vlmdemo.views.summary import describe_closer_looks


def about(path, *box):
    return Turn.from_user("What?", (cut_region(open_media(path)[0], Region(box)),))


@pytest.mark.parametrize("model", ONE_OF_EACH_FAMILY)
def test_regions_lie_around_the_peaks_that_a_neutral_prompt_lacks(model):
    media = cut_region(picture_of((3000, 2000)), Region((1000, 500, 2600, 1700)))
    (visual,) = plan(find_release(model).geometry, [media], 400)
    cells = [
        (media.map_to_whole(left, top), media.map_to_whole(right, bottom))
        for grid in visual.layout.grids
        for top, bottom in zip(grid.ys, grid.ys[1:], strict=False)
        for left, right in zip(grid.xs, grid.xs[1:], strict=False)
    ]

    def attention(*peaks):
        return [1 + sum(high for x, y, high in peaks if a[0] <= x < b[0] and a[1] <= y < b[1]) for a, b in cells]

    sink, peaks = (1010, 510, 90), [(2300, 1550, 9), (1300, 1100, 5)]
    regions = find_peak_regions(visual, attention(sink, *peaks), attention(sink), 3)
    for region, (x, y, _), size in zip(regions, [peaks[0], *peaks], [(800, 400), (534, 534), (800, 400)], strict=True):
        left, top, right, bottom = region.box
        assert 1000 <= left < x < right <= 2600
        assert 500 <= top < y < bottom <= 1700
        assert (right - left, bottom - top) == pytest.approx(size, abs=1)


def said(*tokens, finish="stop"):
    return Answer(tokens=[Token(0, text, 0.0, chance) for text, chance in tokens], finish=finish)


def test_the_kept_answer_is_sure_of_its_digits_or_is_borne_out():
    guess = said(*[(word, 0.99) for word in ("The", " total", " is", " ")], ("1.50", 0.5), (".", 0.99))
    assert pick_best_answer([guess, said(("7.50", 0.9), ("", 0.6))]) == 1
    assert pick_best_answer([said(("7.50", 0.9)), said(("$1,50", 0.6)), said(("1.50", 0.7))]) == 2
    assert pick_best_answer([said(("Total 7.50, tax 0.45", 0.99)), said(("8.20", 0.8)), said(("", 1.0))]) == 1


@pytest.mark.parametrize("name", tiny.ALL)
def test_the_kept_answer_is_that_on_its_region_alone(engine, tiny_model, name):
    answer = ask(engine, tiny_model(name), user("What?", CAT, COFFEE), budget=64, closer=True)
    closer = answer.closer
    assert token_ids(closer.answers[0]) == token_ids(
        ask(engine, tiny_model(name), user("What?", CAT, COFFEE), budget=64)
    )
    assert len(closer.regions) == (2 if closer.answers[0].started.visuals[closer.input].tokens <= 128 else 3)
    assert token_ids(answer) == token_ids(closer.answers[closer.kept])
    alone = ask(engine, tiny_model(name), about([CAT, COFFEE][closer.input], *closer.regions[0].box), budget=64)
    assert token_ids(closer.answers[1]) == token_ids(alone)


@pytest.mark.parametrize("earlier", [CAT, COFFEE])
def test_it_looks_at_the_latest_message_that_has_a_picture(engine, tiny_model, earlier):
    latest = COFFEE if earlier == CAT else CAT
    turns = user("What?", earlier), assistant("A."), user("And this?", latest), assistant("B."), user("Sure?")
    closer = ask(engine, tiny_model("idefics3"), *turns, budget=64, closer=True).closer
    assert closer.input == 1
    assert {region.path for region in closer.regions} == {latest}


@pytest.fixture
def look_at_page_two():
    """A marked answer about a document, whose kept closer look is on the second page."""
    scripted, question = ScriptedEngine('{"point_2d": [250, 500]}'), user("What?", DATA / "inputs" / "two_pages.pdf")
    exchange = talk(conversation_of(QWEN), scripted, question).get_exchange(0)
    region = cut_region(question.media[1], Region((0, 0, 100, 100)))
    look = collect(scripted.answer(restrict_to_region(exchange.request, region)))
    exchange.answer = replace(look, closer=Closer((exchange.answer, look), kept=1, input=1))
    return exchange


def test_the_page_and_the_command_name_what_was_looked_at(look_at_page_two):
    assert "two_pages.pdf, page 2" in render_closer_look(look_at_page_two, None).partition("</figure>")[0]
    assert "two_pages.pdf, page 2" in describe_closer_looks(look_at_page_two.answer)[1]
    assert make_answer_record(look_at_page_two)["closer"]["name"] == "two_pages.pdf, page 2"


def test_the_marks_file_numbers_inputs_as_the_conversation_does(look_at_page_two):
    marks = build_marks_file(look_at_page_two)
    assert [each["name"] for each in marks["inputs"]] == ["two_pages.pdf, page 1", "two_pages.pdf, page 2"]
    assert [mark["input"] for mark in marks["marks"]] == [1]


def test_a_region_is_cached_as_itself_and_answered_as_a_cropped_file_is(engine, tiny_model, tmp_path):
    boxes, model = [(0, 0, 200, 150), (200, 100, 400, 250)], tiny_model("qwen3_vl")
    Image.open(CAT).crop(boxes[1]).save(tmp_path / "a.png")
    first, second = (ask(engine, model, about(CAT, *box)) for box in boxes)
    assert second.started.reused_tokens < second.started.visual_tokens
    cropped = ask(engine, model, user("What?", tmp_path / "a.png"))
    chances = [[token.probability for token in each.tokens] for each in (first, second, cropped)]
    assert chances[0] != chances[1] == pytest.approx(chances[2], rel=1e-4)


def test_a_mark_on_a_region_is_in_the_wholes_pixels():
    chat = talk(conversation_of(QWEN), ScriptedEngine('{"point_2d": [250, 500]}'), about(CAT, 100, 50, 300, 250))
    assert make_answer_record(chat.get_exchange(0))["marks"][0]["points"] == [[150, 150]]


def test_with_no_picture_it_says_that_it_did_not_look(engine, tiny_model):
    answer = ask(engine, tiny_model("isaac"), user("Hi"), closer=True)
    assert answer.closer is None
    assert answer.started.notes[-1].text == "No closer look was taken: it needs a picture."


def test_regions_and_closer_looks_are_saved_and_repeated(engine, tiny_model, tmp_path, capsys, monkeypatch):
    def repeated(*arguments):
        assert main([*map(str, arguments), "--device=cpu", "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    monkeypatch.chdir(EXAMPLES)
    chat = conversation_of(tiny_model("qwen3_vl"), max_new_tokens=6, trim=True)
    talk(chat, engine, about(EXAMPLES / "invoice.png", 0, 60, 1100, 400)).look_closer(0)
    record = make_answer_record(talk(chat, engine).get_exchange(0))
    line = repeated(*shlex.split(make_command(chat.threads[0]))[1:])
    assert line["closer"] == record["closer"]
    assert line["region"] == record["region"]
    assert 60 <= record["region"][1] < record["region"][3] < 400

    earlier = record["closer"]
    chat.look_closer(0, Region((50, 200, 600, 340)))
    record = make_answer_record(talk(chat, engine).get_exchange(0))
    assert record["closer"]["regions"] == [*earlier["regions"], [50, 200, 600, 340]]
    assert record["closer"]["texts"][:-1] == earlier["texts"]
    assert record["closer"]["kept"] == len(earlier["regions"])
    assert make_command(chat.threads[0]) is None
    path = stored(chat, tmp_path / "a.vlmdemo")
    assert make_answer_record(opened(path, tmp_path).get_exchange(0)) == record
    assert repeated("ask", "--repeat", path)["same_text"]


@pytest.mark.weights
def test_a_closer_look_cures_the_examples_misread(engine):
    question = user("What is the ticket number?", EXAMPLES / "ticket.png")
    answer = ask(engine, SMOLVLM, question, budget=64, closer=True, max_new_tokens=24)
    assert ["58306942" in each.text for each in (answer.first_look, answer)] == [False, True]
