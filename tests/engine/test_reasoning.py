"""Any model's reasoning is set apart from its answer, and a tag that is only mentioned stays in the text."""

import json

import pytest

from tests.support import CAT, ask, user, write_settings
from vlmdemo.api.chunks import join_chunks, stream_chunks
from vlmdemo.api.completions import CompletionRequest, build_conversation
from vlmdemo.chat.conversion import flatten_to_turns
from vlmdemo.chat.exchange import Exchange
from vlmdemo.cli import main
from vlmdemo.core.settings import Settings
from vlmdemo.engine.engine import Engine
from vlmdemo.engine.reasoning import REASONING_TAGS, split_reply
from vlmdemo.evals.scoring.scorer import score_answer

THOUGHT = "It may be red. No, look again."
LONE = [THOUGHT, "\n</think>\n\n", "Blue."]
REPLIES = [
    LONE,
    [THOUGHT, "</think>", "Blue."],
    [THOUGHT, "◁/think▷", "Blue."],
    ["<think>", THOUGHT, "</think><answer>", "<|begin_of_box|>Blue<|end_of_box|>.", "</answer>"],
    *([opening, THOUGHT, closing, "Blue."] for opening, closing in REASONING_TAGS.items()),
]


@pytest.fixture
def serve(fake_server, listing):
    def serve(pieces):
        fake_server.script = [{"content": piece} for piece in pieces]
        return Engine(listing(fake_server.entry("any")))

    return serve


@pytest.fixture
def run(fake_server, tmp_path, capsys):
    def run(pieces, *arguments):
        fake_server.script = [{"content": piece} for piece in pieces]
        write_settings(tmp_path / "settings.toml", fake_server.entry("any"))
        assert not main([*map(str, arguments), "--settings", str(tmp_path / "settings.toml")])
        return capsys.readouterr()

    return run


@pytest.mark.parametrize("pieces", REPLIES)
@pytest.mark.parametrize("by_character", [False, True])
def test_reasoning_is_set_apart_and_not_sent_back(serve, pieces, by_character):
    answer = ask(serve("".join(pieces) if by_character else pieces), "far", user("Which colour?"))
    assert (answer.reasoning, answer.text) == (THOUGHT, "Blue.")
    assert flatten_to_turns([Exchange(user("Which colour?"), answer=answer)])[-1].text == "Blue."


@pytest.mark.parametrize(
    "written",
    [
        "The tag </think> ends it.",
        "It ends with </think>\nThat is all.",
        "Write `</think>`.",
        "</think> is a closing tag.",
        "The page says:\n<think>\nHm.\n</think>\nYes.",
        "```\nHm.\n</think>\nYes.\n```",
        '{"line": "Done.</think>Next", "other": "<|begin_of_box|>7<|end_of_box|>"}',
        "The last line is:\n</think>",
        "[THINK] before you print",
        "<answer>7</answer>",
        "GLM writes <|begin_of_box|> and <|end_of_box|>.",
        "Use `<|begin_of_box|>7<|end_of_box|>`.",
        "It begins with <|begin_of_box|>, then a number.",
    ],
)
def test_a_mentioned_tag_stays_in_the_text(written):
    reply = split_reply(written, is_opened_by_prompt=False, is_complete=True, may_wrap_answer=True)
    assert (reply.reasoning, reply.text, reply.final_answer) == ("", written, "")


def test_the_four_families_keep_answer_tags_that_were_asked_for(fake_server, listing, tiny_model):
    fake_server.script = [{"content": "<think>Hm.</think><answer>7</answer>"}]
    engine = Engine(listing(fake_server.entry(tiny_model("qwen3_vl"))))
    assert ask(engine, "far", user("How many?")).text == "<answer>7</answer>"


@pytest.mark.parametrize(
    ("pieces", "expected", "metric", "correct"),
    [
        *((pieces, "blue", None, 1) for pieces in (LONE, REPLIES[4], REPLIES[5])),
        *((pieces, "red", None, 0) for pieces in (LONE, REPLIES[4], REPLIES[5])),
        (["<|begin_of_box|>Yes<|end_of_box|>"], "yes", None, 1),
        (["There are 3 cats and 4 dogs, so <|begin_of_box|>7<|end_of_box|>"], "7", None, 1),
        (["<|begin_of_box|>Harbour Road<|end_of_box|>"], "Harbour Road", "anls", 1),
        (["The sign on the left says <|begin_of_box|>Harbour Road<|end_of_box|>."], "Harbour Road", "exact", 1),
        (["Red or blue? It is <|begin_of_box|>blue<|end_of_box|>."], "red", None, 0),
    ],
)
def test_a_batch_scores_the_final_answer(run, tmp_path, pieces, expected, metric, correct):
    (tmp_path / "cat.png").write_bytes(CAT.read_bytes())
    table = tmp_path / "table.csv"
    table.write_text(f"file,prompt,expected\ncat.png,What is it?,{expected}\n")
    flags = ["--metric", metric] if metric else []
    line = json.loads(run(pieces, "batch", table, "--column", "far", "--out", tmp_path / "out", "--json", *flags).out)
    assert line["correct"] == correct
    assert "_of_box" not in line["text"]


def test_markers_in_a_stored_result_still_count():
    assert score_answer("It says <|begin_of_box|>Road<|end_of_box|>.", ["Road"], metric="exact")["correct"] == 1


def test_a_pipe_gets_only_the_answer_and_the_user_is_told(run):
    printed = run(LONE, "ask", "Which colour?", "--model", "far")
    assert printed.out == "Blue.\n"
    assert "no opening tag" in printed.err


@pytest.mark.parametrize(
    ("pieces", "stream", "content", "reasoning"),
    [(LONE, False, "Blue.", THOUGHT), (LONE, True, "".join(LONE), None), (REPLIES[3], True, "Blue.", THOUGHT)],
)
def test_v1_sets_apart_all_that_it_has_not_sent(serve, tmp_path, pieces, stream, content, reasoning):
    engine = serve(pieces)
    request = CompletionRequest(model="far", messages=[{"role": "user", "content": "Hi"}], stream=stream)
    chunks = stream_chunks(request, build_conversation(request, tmp_path, Settings(), ""), engine)
    reply = join_chunks([chunk for chunk in chunks if chunk])
    message = reply["choices"][0]["message"]
    assert (message["content"], message.get("reasoning_content")) == (content, reasoning)
    assert any("no opening tag" in note for note in reply["notes"]) == (pieces is LONE)
