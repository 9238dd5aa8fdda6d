"""A growing answer, read piece by piece, gives the whole answer's text at a cost in line with its length."""

import random
from types import SimpleNamespace

import pytest

from tests.scripted_engine import QWEN, THINKING, ScriptedEngine
from tests.support import user
from vlmdemo.api import calls, python
from vlmdemo.api.chunks import stream_chunks
from vlmdemo.api.completions import CompletionRequest, build_conversation
from vlmdemo.chat.column import Column
from vlmdemo.chat.conversation import Conversation
from vlmdemo.cli import main
from vlmdemo.core.options import Options
from vlmdemo.core.settings import Settings
from vlmdemo.engine.answer import Answer, Finished, Token
from vlmdemo.engine.reasoning import remove_final_markers
from vlmdemo.engine.text_stream import AnswerReader, MarkerFinder

FRAGMENTS = ["<think>", "</think>", "<", "</thi", "<thi", "nk>", " ", "\n\n", "a", "b c", ""]
OTHER_FRAGMENTS = ["[THINK]", "[/THINK]", "<answer>", "</answer>", "<|begin_of_box|>", "<|end_of_box|>", "{", "`", "."]


def cut_at_random(text, rng):
    cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randrange(12)))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]


@pytest.mark.parametrize("finish", ["stop", "length"])
@pytest.mark.parametrize("reasoning_open", [False, True])
def test_the_pieces_add_up_to_the_answer(reasoning_open, finish):
    rng = random.Random(0)
    for _ in range(2000):
        written = "".join(rng.choices(FRAGMENTS, k=rng.randrange(8)))
        answer = Answer(started=SimpleNamespace(reasoning_open=reasoning_open, family="other"))
        reader = AnswerReader(answer)
        text = reasoning = ""
        for event in [*(Token(0, piece, 0) for piece in cut_at_random(written, rng)), Finished(finish)]:
            answer.add(event)
            new = reader.read_new()
            text += new.text
            reasoning += new.reasoning
            if not answer.reply.lone_tag and "</" not in written:  # Nothing is held back for longer than it must be.
                assert text == answer.text or answer.text == "" or answer.text.endswith(("<", "<thi")), written
        check_pieces(answer, reasoning, text)
        assert reader.read_new() == ("", "")


@pytest.mark.parametrize("finish", ["stop", "length"])
def test_the_pieces_add_up_with_any_tags_and_markers(finish):
    rng = random.Random(0)
    for _ in range(10_000):
        opening = rng.choice(["", "<think>a</think>", "[THINK]a[/THINK]<answer>"])
        written = opening + "".join(rng.choices(FRAGMENTS + OTHER_FRAGMENTS, k=rng.randrange(8)))
        answer = Answer(started=SimpleNamespace(reasoning_open=False, family="other"))
        reader = AnswerReader(answer)
        pieces = []
        for event in [*(Token(0, piece, 0) for piece in cut_at_random(written, rng)), Finished(finish)]:
            answer.add(event)
            pieces.append(reader.read_new())
        check_pieces(answer, "".join(new.reasoning for new in pieces), "".join(new.text for new in pieces))


def check_pieces(answer, reasoning, text):
    if answer.reply.lone_tag and text != answer.text:  # The reasoning went out as text, and so its tag did too.
        assert reasoning == "", answer.written
        assert text == remove_final_markers(answer.written.strip(), answer.finish == "stop")[0], answer.written
        return
    assert text == answer.text, answer.written
    was_never_closed = answer.finish == "stop" and not answer.reply.text_start
    assert reasoning == answer.reasoning or was_never_closed, answer.written


def test_a_marker_is_found_however_the_text_is_cut():
    rng = random.Random(0)
    for _ in range(2000):
        text = "".join(rng.choices("ab", k=12))
        marker = "".join(rng.choices("ab", k=rng.randint(1, 5)))
        finder = MarkerFinder([marker])
        passed = ""
        for piece in cut_at_random(text, rng):
            if not finder.is_found:
                passed += finder.add(piece)[0]
        assert passed + finder.held_back == text.partition(marker)[0]
        assert finder.is_found == (marker in text)


def stream_through_v1(engine, model, tmp_path, monkeypatch):
    request = CompletionRequest(model=model, messages=[{"role": "user", "content": "Hi"}], max_tokens=999, stop="END")
    list(stream_chunks(request, build_conversation(request, tmp_path, Settings(), ""), engine))


def stream_through_python(engine, model, tmp_path, monkeypatch):
    monkeypatch.setattr(python, "_get_engine", lambda: engine)
    list(python.Chat(model, max_new_tokens=999).stream("Hi"))


def stream_through_command(engine, model, tmp_path, monkeypatch):
    monkeypatch.setattr("vlmdemo.engine.engine.Engine", lambda settings: engine)
    main(["ask", "Hi", "--model", model, "--max-new-tokens", "999"])


@pytest.mark.parametrize("model", [QWEN, THINKING])
@pytest.mark.parametrize("stream", [stream_through_v1, stream_through_python, stream_through_command])
def test_each_token_is_read_only_a_few_times(stream, model, tmp_path, monkeypatch):
    reads = []

    def count_read(token, name):
        if name == "text":
            reads.append(name)
        return object.__getattribute__(token, name)

    monkeypatch.setattr(Token, "__getattribute__", count_read)
    words = [f"word{number}" for number in range(800)]
    words[400] = "</think>"
    stream(ScriptedEngine(" ".join(words)), model, tmp_path, monkeypatch)
    assert len(words) <= len(reads) < 20 * len(words)


def test_updates_that_hold_the_whole_text_come_less_often_as_it_grows(monkeypatch):
    def count_characters_sent(word_count):
        conversation = Conversation([Column(QWEN)], Options(max_new_tokens=word_count))
        clock = SimpleNamespace(monotonic=lambda: len(conversation.threads[0][0].answer.tokens) / 1000)
        monkeypatch.setattr(calls, "time", clock)
        engine = ScriptedEngine(" ".join(f"w{number:05}" for number in range(word_count)))
        return sum(len(line["text"]) for (line,) in calls.stream_answers(engine, conversation, user("Hi")))

    assert count_characters_sent(16_000) < 8 * count_characters_sent(4000)  # A fixed pause would give 16 times.
