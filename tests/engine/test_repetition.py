"""What is a loop, and what only looks like one."""

import json
import random

import pytest

from tests.scripted_engine import QWEN, ScriptedEngine
from tests.support import SMOLVLM, ask, conversation_of, talk, user
from vlmdemo.chat.record import make_answer_record
from vlmdemo.core.settings import Settings
from vlmdemo.engine.answer import Finished, Token
from vlmdemo.engine.engine import Engine
from vlmdemo.engine.local.sampling import Sampler
from vlmdemo.engine.repetition import stop_at_repetition

_random = random.Random(0)
_BOXES = [[x, y, x + 40, y + 30] for y in range(0, 900, 60) for x in range(0, 900, 60)]

LOOPS = {
    "a word": "the " * 900,
    "a sentence": "It is a street. " + "There is a car on the left side of the road. " * 90,
    "keywords": "Keywords: sky, tree, " + "landscape, nature, outdoors, travel, " * 90,
    "one box": "[\n" + '\t{"bbox_2d": [12, 34, 56, 78], "label": "sheep"},\n' * 90,
    "a numbered list": "".join(f"{number}. A red cup on the table.\n" for number in range(1, 150)),
    "Chinese": "图中有一只猫。" * 400,
    "a paragraph of reasoning": ("Wait, let me count again. " + " ".join(f"Sheep {n} is white." for n in range(30)))
    * 9,
    "one dotted line": ("Chapter one" + "." * 600 + "7\n") * 12,
    "endless line items": '{"items": [' + '{"name": "Coffee", "quantity": 1, "price": 3.5}, ' * 400,
    "a word inside a field": '{"items": [{"name": "a"}, {"name": "' + "the " * 900,
    "endless dots": "Contents" + "." * 20_000,
    "an endless section number": "<section_header_level_1>2.3" + ".3" * 2000,
}
NO_LOOPS = {
    "a long table": "| Item | Count | Price |\n" + "".join(f"| Bolt M{n} | 1 | 0.10 |\n" for n in range(600)),
    "a table of equal rows": "| Day | Hours |\n|---|---|\n" + "| Closed | Closed |\n" * 100,
    "empty rows of a form": "<table>" + "<tr><td></td><td></td></tr>" * 120 + "</table>",
    "similar boxes": json.dumps([{"bbox_2d": box, "label": "sheep"} for box in _BOXES], indent=1),
    "a track at rest": '<tracks coords="' + ";".join(f"{n / 2} 1 497 438" for n in range(600)),
    "dotted leaders": "".join(f"Chapter {n} {'. ' * 60}{n * 9}\n" for n in range(40)),
    "a row of dots": "Name: " + "." * 2000,
    "a rule": "-" * 1500,
    "a matrix": "\n".join(" ".join(_random.choice("0001") for _ in range(60)) for _ in range(60)),
    "equal line items": json.dumps({"items": [{"name": "Coffee", "quantity": 1, "price": 3.5}] * 120}),
    "long equal line items": json.dumps([{f"field {n}": "Flat white, large" for n in range(9)}] * 30, indent=2),
    "equal names in a list": json.dumps(["Flat white, large"] * 100),
    "a refrain": "Row, row, row your boat, gently down the stream.\n" * 4,
    "a count": ", ".join(map(str, range(2000))),
}


def ending(text):
    """How it ends, and how much of it is kept, if it comes three characters at a time."""
    tokens = [Token(0, text[at : at + 3], 0) for at in range(0, len(text), 3)]
    events = list(stop_at_repetition(event for event in (*tokens, Finished("stop"))))
    assert events[:-1] == tokens[: len(events) - 1]
    return events[-1].reason, 3 * (len(events) - 1)


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_is_ended(name):
    finish, kept = ending(LOOPS[name])
    assert finish == "repeat"
    assert kept < 0.7 * len(LOOPS[name])


@pytest.mark.parametrize("name", NO_LOOPS)
def test_what_only_looks_alike_goes_on(name):
    assert ending(NO_LOOPS[name])[0] == "stop"


@pytest.mark.parametrize(("count", "incomplete"), [(40, False), (2000, True)])
def test_equal_items_of_an_extraction_go_on_but_not_for_ever(count, incomplete):
    text = json.dumps({"items": [{"name": "Tile", "size": [20, 30]}] * count})
    chat = conversation_of(QWEN, fields='{"properties": {"items": {"type": "array"}}}')
    record = make_answer_record(talk(chat, ScriptedEngine(text), user("Read it.")).get_exchange(0))
    assert record["finish"] == ("repeat" if incomplete else "stop")
    assert record["incomplete"] is incomplete


def test_the_engine_ends_a_loop_unless_that_is_switched_off(engine, tiny_model, monkeypatch):
    word = 260  # the first 256 tokens are bytes
    monkeypatch.setattr(Sampler, "__call__", lambda sampler, logits: logits.new_tensor([word]).long())
    engines = Engine(Settings(device="cpu")), engine
    ended, whole = (ask(each, tiny_model("isaac"), user("Hi"), max_new_tokens=250) for each in engines)
    assert ended.finish == "repeat"
    assert whole.finish == "length"
    assert whole.text.startswith(ended.text)
    assert len(ended.text) >= 799


@pytest.mark.weights
@pytest.mark.slow
def test_a_real_loop_is_ended():
    engine, prompts = (
        Engine(Settings(device="cpu")),
        ("Write a long poem about rain.", "List fifty things to pack for a trip."),
    )
    assert "repeat" in (ask(engine, SMOLVLM, user(prompt), max_new_tokens=450).finish for prompt in prompts)
