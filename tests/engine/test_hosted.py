"""Hosted models' estimated tokens, the size at which servers get pictures, and the check of a server's count."""

import base64
import io
import json

import pytest
from PIL import Image

from tests import processors
from tests.support import CAT, ask, user, write_settings
from vlmdemo.cli import main
from vlmdemo.engine.checkpoints import resolve
from vlmdemo.engine.checkpoints.resolver import needs_hub
from vlmdemo.engine.engine import Engine
from vlmdemo.families.other.hosted import EstimatedGeometry, find_token_rule
from vlmdemo.views.summary import list_answer_facts

SCAN = (4961, 7016)


def lay_out(name, size, budget=None):
    return EstimatedGeometry(rule=find_token_rule(name)).lay_out_image(size, budget)


def get_sent_size(body):
    (url,) = [part["image_url"]["url"] for part in body["messages"][0]["content"] if "image_url" in part]
    return Image.open(io.BytesIO(base64.b64decode(url.split(",")[1]))).size


@pytest.mark.parametrize(
    ("name", "size", "sent", "tokens"),
    [
        ("gpt-4o", (1024, 1024), (768, 768), 765),
        ("gpt-4o", (2048, 4096), (768, 1536), 1105),
        ("gpt-5.4", (1024, 1024), (1024, 1024), 1229),
        ("gpt-5.4", (2048, 2048), (1600, 1600), 3000),
        ("gpt-6-astra", (4096, 512), (4096, 512), 2458),
        ("o4-mini", (1800, 2400), (1056, 1408), 2498),  # OpenAI gives 1,452 patches and a multiplier of 1.72.
        ("claude-sonnet-4-6", (200, 200), (200, 200), 64),
        ("claude-sonnet-4-6", (1092, 1092), (1092, 1092), 1521),
        ("claude-sonnet-4-6", (1920, 1080), (1456, 819), 1560),
        ("claude-sonnet-4-6", (2000, 1500), (1269, 952), 1564),
        ("claude-sonnet-4-6", (1075, 1520), (924, 1307), 1551),
        ("claude-opus-4-7", (2000, 1500), (2000, 1500), 3888),
        ("claude-opus-4-7", (3840, 2160), (2576, 1449), 4784),
        ("gemini-2.5-flash", (384, 384), (384, 384), 258),
        ("gemini-2.5-flash", (960, 540), (960, 540), 6 * 258),
        ("gemini-3-pro-preview", (960, 540), (960, 540), 1120),
    ],
)
def test_the_rules_give_the_makers_worked_examples(name, size, sent, tokens):
    layout = lay_out(name, size)
    assert (layout.basis, layout.sent_size, layout.visual_tokens) == ("estimated", sent, tokens)


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("openai/gpt-4o-2024-08-06", "gpt-4o"),
        ("azure/GPT-4o-mini", "gpt-4o-mini"),
        ("gpt-5-chat-latest", "gpt-5"),
        ("anthropic/claude-sonnet-4.5", "claude-sonnet-4-6"),
        ("anthropic/claude-3.7-sonnet:thinking", "claude-sonnet-4-6"),
        ("claude-opus-4-20250514", "claude-sonnet-4-6"),
        ("us.anthropic.claude-haiku-4-5-20251001-v1:0", "claude-sonnet-4-6"),
        ("claude-opus-4-1@20250805", "claude-sonnet-4-6"),
        ("openrouter/anthropic/claude-sonnet-5", "claude-opus-4-7"),
        ("models/gemini-2.0-flash-001", "gemini-2.5-flash"),
        ("google/gemini-2.5-flash-lite-preview-09-2025", "gemini-2.5-flash"),
        ("google/gemini-3.1-pro-preview", "gemini-3-flash"),
    ],
)
def test_a_gateways_spelling_finds_the_same_rule(spelling, name):
    assert find_token_rule(spelling) is find_token_rule(name) is not None


@pytest.mark.parametrize(
    "name", ["gpt-7", "gpt-5.3", "o3-mini", "grok-4", "gemini-flash-latest", "me/gemma-claude-opus-4-6", "llava-o1"]
)
def test_a_model_with_no_published_rule_has_none(name):
    assert find_token_rule(name) is None


@pytest.mark.parametrize("name", ["gpt-4o", "gpt-5.4", "gpt-6-astra", "claude-opus-4-7", "gemini-2.5-pro"])
@pytest.mark.parametrize("size", [SCAN, (640, 480), (70_000, 3), (1, 1)])
def test_a_budget_is_met_by_a_picture_that_the_server_leaves_alone(name, size):
    for budget in (300, 1000, 50_000):
        layout = lay_out(name, size, budget)
        assert 0 < layout.visual_tokens <= budget
        assert find_token_rule(name).shrink(layout.sent_size) == layout.sent_size


def test_a_budget_that_saves_nothing_shrinks_nothing():
    assert lay_out("gemini-3-flash", (960, 540), 64).sent_size == (960, 540)
    assert lay_out("gpt-4o", (1000, 1000), 64).sent_size == (512, 512)


@pytest.mark.parametrize("entry", [{"id": "openai/gpt-4o"}, {"id": "my-deployment", "like": "gpt-4o"}])
@pytest.mark.parametrize("counted", [20, 9000])
def test_an_estimate_says_so_with_its_price_and_blames_no_server(fake_server, listing, entry, counted):
    fake_server.prompt_tokens = counted
    engine = Engine(listing(fake_server.entry("", price_in=2, price_out=10) | entry))
    assert not needs_hub("far")
    answer = ask(engine, "far", user("What?", CAT), budget=255)
    notes = answer.started.notes
    assert any("estimate" in note.text and "255 tokens" in note.text and "$0.00051" in note.text for note in notes)
    assert all(note.kind != "server_layout" for note in notes)
    assert f"{counted:,} prompt tokens (255 visual by estimate)" in list_answer_facts(answer)


def test_a_clips_stills_say_that_they_are_estimated(fake_server, listing, clip_path):
    answer = ask(Engine(listing(fake_server.entry("gpt-4o"))), "far", user("What?", clip_path))
    assert any("estimate" in note.text for note in answer.started.notes)


@pytest.mark.parametrize("name", ["unheard-of", "gemini-3-flash", "gpt-6-astra"])
def test_a_huge_scan_is_limited_unless_a_budget_asks_for_more(fake_server, listing, name):
    listing(fake_server.entry(name))
    geometry = resolve("far").geometry
    assert geometry.lay_out_image(SCAN, None).sent_size == (1722, 2435)
    assert geometry.lay_out_image(SCAN, 16_000).sent_size[0] > 3000


@pytest.mark.parametrize(
    ("name", "sent", "figure"),
    [("unheard-of", (2048, 2048), " 800 with the text"), ("gpt-4o", (768, 768), "765 by estimate, 800 with the text")],
)
def test_the_commands_say_what_was_shrunk_and_give_the_servers_count(fake_server, tmp_path, capsys, name, sent, figure):
    scan = tmp_path / "scans" / "scan.png"
    scan.parent.mkdir()
    Image.new("RGB", (2500, 2500), "white").save(scan)
    fake_server.prompt_tokens = 800
    write_settings(tmp_path / "settings.toml", fake_server.entry(name))
    settings = ["--settings", str(tmp_path / "settings.toml")]

    main(["ask", "What?", str(scan), "--model", "far", *settings])
    assert f"Shrunk from 2500 × 2500 and sent at {sent[0]} × {sent[1]}." in capsys.readouterr().err
    main(["batch", str(scan.parent), "--prompt", "What?", "--column", "far", "--out", str(tmp_path / "out"), *settings])
    printed = capsys.readouterr()
    assert "Shrunk before sending" in printed.err
    assert figure in printed.out
    assert "800 prompt tokens" in (tmp_path / "out" / "report.html").read_text()
    assert json.loads((tmp_path / "out" / "results.jsonl").read_text())["shrunk"]
    assert [get_sent_size(body) for body in fake_server.bodies] == [sent, sent]


def test_a_measured_model_is_sent_no_more_than_it_can_use(fake_server, listing, tmp_path):
    listing(fake_server.entry(processors.write_settings_files("squashed", tmp_path / "model")))
    layout = resolve("far").geometry.lay_out_image(SCAN, None)
    assert (layout.basis, layout.sent_size, layout.resized) == ("measured", (1722, 2435), (448, 448))


@pytest.mark.parametrize(("share", "system_tokens", "differs"), [(1, 400, False), (0.5, 0, True), (4, 400, True)])
def test_a_measured_layout_allows_for_row_breaks_and_a_default_system_prompt(
    fake_server, listing, tmp_path, share, system_tokens, differs
):
    folder = processors.write_settings_files("row-breaks", tmp_path / "model")
    template = tmp_path / "model" / "chat_template.jinja"
    template.write_text("You are helpful. " * 100 + (template.read_text() if template.exists() else "[IMG]"))
    engine = Engine(listing(fake_server.entry(folder)))
    (grid,) = resolve("far").geometry.lay_out_image(Image.open(CAT).size, None).grids
    fake_server.prompt_tokens = int(share * grid.tokens) + grid.rows + system_tokens + 10
    notes = [note.text for note in ask(engine, "far", user("What?", CAT)).started.notes if note.kind == "server_layout"]
    assert bool(notes) == differs
    assert not any("about 0" in note for note in notes)


def test_a_known_template_shows_that_a_served_answer_begins_with_reasoning(fake_server, listing, tmp_path):
    folder = processors.write_settings_files("squashed", tmp_path / "model")
    (tmp_path / "model" / "chat_template.jinja").write_text("Assistant: <think>\n")
    assert ask(Engine(listing(fake_server.entry(folder))), "far", user("Hi")).started.reasoning_open
