"""An extraction that was cut is marked as incomplete, and the value that was cut is never given as data."""

import io
import json
import re
from contextlib import closing
from string import ascii_lowercase

import openpyxl
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.chat.test_saved import opened, stored
from tests.engine.test_any_server import delta, events
from tests.scripted_engine import QWEN, ScriptedEngine
from tests.support import conversation_of, talk, user
from vlmdemo.chat.export.command import make_command
from vlmdemo.chat.record import make_answer_record, upgrade_extraction_record
from vlmdemo.cli import main
from vlmdemo.core.json_objects import read_object_data, walk_named_leaves
from vlmdemo.engine.checkpoints import resolve
from vlmdemo.engine.checkpoints.preprocessing import load_prompter
from vlmdemo.engine.engine import Engine
from vlmdemo.engine.local.sampling import choose_tokens
from vlmdemo.evals.batches.storage.fields_xlsx import build_fields_xlsx
from vlmdemo.ui.parts.reply.reply import render_reply

PRICES = json.dumps({"properties": {"items": {"type": "array"}, "total": {"type": "number"}}})
INVOICE = {"items": [{"name": f"Bolt M{number}", "price": 1311.56} for number in range(300)], "total": 393468.0}


def extract(text, fields=PRICES, **options):
    return talk(conversation_of(QWEN, fields=fields, **options), ScriptedEngine(text), user("Read it."))


def record_of(text, fields=PRICES, **options):
    return make_answer_record(extract(text, fields, **options).get_exchange(0))


@pytest.mark.parametrize(
    ("text", "data"),
    [
        ('{"items": [{"name": "Bolt", "price": 13', {"items": [{"name": "Bolt"}]}),
        ('{"items": [{"price": 1311.56}, {"name": "Bo', {"items": [{"price": 1311.56}]}),
        ('{"items": [1, 2', {"items": [1]}),
        ('{"total": 5, "items": [', {"total": 5}),
        ('{"total": 5, "ite', {"total": 5}),
        ('{"total": 5, "items": ["a \\"', {"total": 5}),
        ('{"items": ["Bolt"', {"items": ["Bolt"]}),
        ('{"total": 13', {}),
        ("I cannot read it.", None),
    ],
)
def test_the_value_that_was_cut_is_left_out(text, data):
    record = record_of(text)
    assert record["data"] == data
    assert record["incomplete"] is True
    assert "incomplete" in record["notes"][-1]


_SCALARS = st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | st.text("a \"\\,:}]'\né", max_size=6)
_VALUES = st.recursive(_SCALARS, lambda inner: st.lists(inner, max_size=3) | st.fixed_dictionaries({"a": inner}))


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.dictionaries(st.sampled_from("abc"), _VALUES, min_size=1), st.sampled_from([None, 1]))
def test_wherever_an_object_is_cut_every_value_that_is_kept_is_whole(whole, indent):
    text, values = json.dumps(whole, indent=indent), list(walk_named_leaves(whole))
    for length in range(1, len(text)):
        kept = list(walk_named_leaves(data)) if (data := read_object_data(text[:length])) else []
        assert kept == values[: len(kept)]
    assert read_object_data(text) == whole


@pytest.mark.parametrize(
    ("text", "data"),
    [
        ('```json\n{"total": 13}\n```\nThat\'s all.', {"total": 13}),
        ('{"name": "a 12" pipe", "total": 13}', {"name": 'a 12" pipe', "total": 13}),
        ("{'items': ['Bolt'], total: 13,}", {"items": ["Bolt"], "total": 13}),
    ],
)
def test_an_untidy_object_that_closes_is_whole(text, data):
    record = record_of(text)
    assert record["data"] == data
    assert record["incomplete"] is False
    assert record["notes"] == []


def test_an_answer_without_fields_is_no_extraction():
    assert record_of("A long tale", fields="", max_new_tokens=1)["incomplete"] is False


def test_a_named_field_that_fills_its_limit_is_left_out():
    record = record_of(json.dumps({"terms": "word " * 40, "total": "5"}), "terms, total")
    assert record["data"] == {"total": "5"}
    assert list(record["confidence"]) == ["total"]
    assert record["incomplete"] is True
    assert "terms" in record["notes"][-1]


def test_a_limit_is_found_through_references_and_alternatives():
    name = {"anyOf": [{"type": "string", "maxLength": 40}, {"type": "null"}]}
    schema = {
        "properties": {"items": {"items": {"$ref": "#/$defs/Item"}}},
        "$defs": {"Item": {"properties": {"name": name}}},
    }
    record = record_of(json.dumps({"items": [{"name": "a" * 40, "n": 1}, {"name": "b"}]}), json.dumps(schema))
    assert record["data"] == {"items": [{"n": 1}, {"name": "b"}]}


@pytest.mark.parametrize(
    ("shape", "value"), [({"maxLength": 3}, "USD"), ({"minLength": 36, "maxLength": 36}, "0123" * 9)]
)
def test_a_code_may_fill_its_limit(shape, value):
    record = record_of(json.dumps({"code": value}), json.dumps({"properties": {"code": shape}}))
    assert record["data"] == {"code": value}
    assert record["incomplete"] is False


def test_a_short_limit_that_stops_a_local_model_is_a_cut(engine, tiny_model, monkeypatch, tmp_path):
    letter = load_prompter(resolve(tiny_model("isaac"))).tokenizer.encode("x")[-1]

    def insist_on_the_letter(logits, samplers):
        return choose_tokens(logits.index_fill(1, torch.tensor([letter]), 1e4), samplers)

    monkeypatch.setattr("vlmdemo.engine.local.sequence.choose_tokens", insist_on_the_letter)
    monkeypatch.setattr("vlmdemo.engine.local.steps.choose_tokens", insist_on_the_letter)
    schema = json.dumps({"properties": {"code": {"type": "string", "maxLength": 3}}, "required": ["code"]})
    chat = talk(conversation_of(tiny_model("isaac"), fields=schema), engine, user("Hi"))
    record = make_answer_record(chat.get_exchange(0))
    assert json.loads(record["text"]) == {"code": "xxx"}
    assert record["data"] == {}
    assert record["incomplete"] is True
    assert make_answer_record(opened(stored(chat, tmp_path / "a.vlmdemo"), tmp_path).get_exchange(0)) == record


@pytest.mark.parametrize(
    ("fields", "whole"), [(PRICES, INVOICE), (",".join(ascii_lowercase), dict.fromkeys(ascii_lowercase, "a b " * 45))]
)
def test_on_auto_an_extraction_goes_on_until_its_object_closes(fields, whole):
    record = record_of(json.dumps(whole), fields)
    assert record["answer_tokens"] > 1024
    assert record["data"] == whole
    assert record["incomplete"] is False


def test_on_auto_a_server_is_allowed_the_longest_answer_and_the_command_leaves_it_on_auto(fake_server, listing):
    engine = Engine(listing(fake_server.entry("gemma3:4b"), max_answer_tokens=20_000))
    chat = talk(conversation_of("far", fields=PRICES), engine, user("Hi"))
    assert fake_server.bodies[0]["max_tokens"] == 20_000
    assert "--max-new-tokens" not in make_command(chat.threads[0])


def test_the_page_marks_an_extraction_that_was_stopped():
    chat = conversation_of(QWEN, fields="vendor, total")
    chat.ask(user("Read it."))
    with closing(chat.run(ScriptedEngine('{"vendor": "ACME", "total": "1 311.56"}'))) as steps:
        while not chat.get_exchange(0).answer.text.endswith('"1'):
            next(steps)
        assert render_reply(chat, 0, 0)["notes"] == ""
    shown = render_reply(chat, 0, 0)
    assert re.findall('<th scope="row">(.*?)</th>', "".join(shown["answer"])) == ["vendor"]
    assert "incomplete" in shown["notes"]


def test_ask_says_that_an_extraction_is_incomplete(fake_server, listing, tmp_path, capsys):
    listing(fake_server.entry("gemma3:4b"))
    fake_server.replies = [events(delta('{"total": "13', "length"))]
    main(["ask", "Hi", "--model=far", "--fields=total", f"--settings={tmp_path / 'listed.toml'}", "--device=cpu"])
    assert "incomplete" in capsys.readouterr().err


def test_the_spreadsheet_marks_incomplete_rows():
    lines = [record_of('{"total": 1311.56}'), record_of('{"total": 13')]
    headings, *rows = openpyxl.load_workbook(io.BytesIO(build_fields_xlsx(lines))).active.values
    whole, cut = (dict(zip(headings, row, strict=True)) for row in rows)
    assert whole["total"] == 1311.56
    assert cut["total"] is None
    assert whole["incomplete"] is False
    assert cut["incomplete"] is True


def test_a_result_from_before_extractions_were_checked_is_checked_now():
    old_record = {
        "text": '{"items": [2, 13',
        "fields": PRICES,
        "finish": "length",
        "data": {"items": [2, 13]},
        "confidence": {"items[0]": 0.9, "items[1]": 0.8},
        "notes": [],
    }
    checked = upgrade_extraction_record(old_record)
    assert checked["data"] == {"items": [2]}
    assert checked["confidence"] == {"items[0]": 0.9}
    assert checked["incomplete"] is True
    assert upgrade_extraction_record(checked) == checked


def test_a_prompt_that_asks_for_json_still_gets_the_list_of_fields(fake_server, listing):
    engine = Engine(listing(fake_server.entry("gemma3:4b")))
    talk(conversation_of("far", fields="vendor, total"), engine, user("Answer in JSON please."))
    assert "with the keys vendor, total" in json.dumps(fake_server.bodies[0]["messages"])
