"""Answers from a vLLM server, or any other that speaks OpenAI's protocol. They do not wait for the device."""

import re
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from vlmdemo.core.errors import ServerFailure, Unable, UserError
from vlmdemo.core.notes import Note
from vlmdemo.core.settings import Server
from vlmdemo.engine.answer import (
    CLOSE_REASONING,
    OPEN_REASONING,
    REMOTE,
    Event,
    Finish,
    Finished,
    Progress,
    Started,
    Token,
)
from vlmdemo.engine.background import run_with_progress
from vlmdemo.engine.checkpoints import Checkpoint
from vlmdemo.engine.checkpoints.preprocessing import load_prompter
from vlmdemo.engine.defaults import PLAIN_ANSWER_TOKENS, choose_seed
from vlmdemo.engine.downloads import download
from vlmdemo.engine.job import Job, build_prompt, collect_notes, estimate_max_prompt_tokens, read_versions
from vlmdemo.engine.remote.body import build_request_body, drop_unsendable_options
from vlmdemo.engine.repetition import stop_at_repetition
from vlmdemo.families.layout import Visual
from vlmdemo.families.request import Request

_FAILURES = ("abort", "error", "content_filter")
# Any other reason, such as eos or end_turn, is an answer's proper end.
_ENDINGS: dict[str, Finish] = {
    "length": "length",
    "max_tokens": "length",
    "model_length": "context",
    "repetition": "repeat",
}


class RemoteBackend:
    def __init__(self) -> None:
        self._tried: set[str] = set()  # models whose tokenizer has been asked for

    def answer(self, job: Job) -> Generator[Event, None, None]:
        events = self._answer(job)
        return stop_at_repetition(events) if job.stop_on_repeat else events

    def _answer(self, job: Job) -> Generator[Event, None, None]:
        checkpoint, request, server = job.checkpoint, job.request, job.checkpoint.server
        assert server and request.options.max_new_tokens
        if job.answer_prefix:  # of a saved answer, from before this name stood for a server
            raise UserError(f"{checkpoint.id} runs on a server, which cannot continue an answer. Retry instead.")
        options, notes = drop_unsendable_options(request.options, server)
        writes_prompt = checkpoint.family.writes_prompt
        if writes_prompt and not checkpoint.has_tokenizer and checkpoint.id not in self._tried:
            with suppress(UserError):  # without it, the server's count is only checked roughly
                checkpoint = yield from download(checkpoint, weights=False)
            self._tried.add(checkpoint.id)
        escape = load_prompter(checkpoint).safe_tokenizer.escape_for_server if writes_prompt else str
        turns = tuple(turn.map_texts(escape) for turn in request.turns)
        sent = replace(options, system=escape(options.system), seed=choose_seed(options))
        room = request.options.max_new_tokens
        request, visuals = replace(request, turns=turns, options=sent), checkpoint.plan(request.media, sent, "")
        started, expected = _foreseen(checkpoint, request, visuals)
        started = replace(started, options=options, notes=started.notes + notes)
        room = min(room, checkpoint.geometry.context - expected.start)

        work = partial(build_request_body, checkpoint, request, visuals, room)
        body = yield from run_with_progress(work, Progress("Preparing the request"))
        yield started
        reader, status, began = _Reader(), Progress("Waiting for the server"), time.perf_counter()
        with closing(_chunks(checkpoint, body, job.has_default_length)) as stream:
            for arrived, item in stream:
                if isinstance(item, dict):
                    yield from (Token(None, text, arrived - began) for text in list(reader.read(item)))
                elif isinstance(item, Note):
                    started = replace(started, notes=(*started.notes, item))
                else:
                    if item:  # the clock starts when the request is sent, or sent again
                        status, began = item, arrived
                    yield status
        if reader.finish in _FAILURES or not (reader.finish or reader.done):
            cause = f"ended the answer for the reason {reader.finish}" if reader.finish else "broke off in mid-answer"
            kind = Unable if reader.finish == "content_filter" else ServerFailure
            raise kind(f"The server of {checkpoint.id} {cause}. Retry.")
        if not reader.has_text:
            yield Token(None, "", time.perf_counter() - began)
        yield _counted(started, reader.usage, expected, server)
        yield Finished(_ENDINGS.get(reader.finish or "", "stop"))


def _chunks(checkpoint: Checkpoint, body: dict[str, Any], has_default_length: bool) -> Generator[Any, None, None]:
    from vlmdemo.engine.remote.stream import BadRequest, chunks  # the client takes a second to import

    try:
        yield from chunks(checkpoint, body)
    except BadRequest:
        if not has_default_length or body["max_tokens"] <= PLAIN_ANSWER_TOKENS:
            raise
        # A server started with a short context refuses our long default. Without one, it allows what is left.
        yield from chunks(checkpoint, {name: value for name, value in body.items() if name != "max_tokens"})


class _Reader:
    """Puts reasoning back between its tags, as a local model writes it."""

    def __init__(self) -> None:
        self.finish: str | None = None
        self.usage: dict[str, Any] = {}
        self.done = self.has_text = self._reasoning = False

    def read(self, chunk: dict[str, Any]) -> Iterator[str]:
        self.usage, self.done = chunk.get("usage") or self.usage, chunk.get("done", False)
        for choice in (chunk.get("choices") or [])[:1]:
            delta = choice.get("delta") or choice.get("message") or {}  # the second, where it is not streamed
            self.finish = choice.get("finish_reason") or self.finish
            if reasoning := _text(delta.get("reasoning") or delta.get("reasoning_content")):
                yield reasoning if self._reasoning else OPEN_REASONING + reasoning
                self.has_text = self._reasoning = True
            if content := _text(delta.get("content") or delta.get("refusal")):
                yield (CLOSE_REASONING if self._reasoning else "") + content
                self.has_text, self._reasoning = True, False


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "".join(map(_text, content))
    return _text(content.get("text")) if isinstance(content, dict) else str(content or "")


def _foreseen(checkpoint: Checkpoint, request: Request, visuals: Sequence[Visual]) -> tuple[Started, range]:
    """With the prompt lengths that would agree with the layouts."""
    prompt_args, visual_tokens = (request.turns, visuals, request.options.system), sum(each.tokens for each in visuals)
    if checkpoint.family.writes_prompt and checkpoint.has_tokenizer:
        prompt = build_prompt(checkpoint, load_prompter(checkpoint), *prompt_args)
        length, opened, slack = len(prompt.ids), prompt.reasoning_open, 2 + 2 * len(visuals)  # for line breaks
        # Ollama makes each picture a message of its own.
        apart = 0 if checkpoint.geometry.server_api == "vllm" else 12 * sum(each.layout.group_count for each in visuals)
        expected = range(length - slack, length + slack + apart + 1)
    else:
        text = len(request.options.system) + sum(len(turn.text) + 20 for turn in request.turns)
        length = (
            visual_tokens
            + sum(checkpoint.geometry.estimate_framing_tokens(each.layout) for each in visuals)
            + text // 4
        )
        opened, expected = False, range(visual_tokens, estimate_max_prompt_tokens(checkpoint, *prompt_args))
    started = Started(
        model=checkpoint.id,
        precision=REMOTE,
        weights_bytes=0,
        prompt_tokens=length if checkpoint.geometry.has_layout else 0,
        visual_tokens=visual_tokens,
        budget=checkpoint.resolve_budget(request.options.budget, ""),
        seed=request.options.seed,
        reasoning_open=opened,
        notes=collect_notes(visuals, request.options),
        source=checkpoint.source,
        device="a server",
        visuals=tuple(visuals),
        family=checkpoint.family.model_types[0],
        settings_file=checkpoint.settings_file,
        versions=read_versions("openai", "pillow", "av"),
    )
    return started, expected


def _counted(started: Started, usage: dict[str, Any], expected: range, server: Server) -> Started:
    reported, written, notes = _count(usage.get("prompt_tokens")), _count(usage.get("completion_tokens")), started.notes
    if started.visual_tokens and reported and reported not in expected:
        text = (
            f"The server cut the input differently: it counted {reported:,} prompt tokens where the tiles shown come "
            f"to about {started.prompt_tokens:,}. Its processor has other settings, or it ignores the budget."
        )
        shorter = " It may also have cut the prompt to fit its context." if reported < expected.start else ""
        notes += (Note("server_layout", text + shorter),)
    cost = None
    if server.price_in is not None and server.price_out is not None:
        if reported:
            cost = (reported * server.price_in + written * server.price_out) / 1e6
        else:
            notes += (Note("settings", "The server gave no token counts, so the cost is unknown."),)
    return replace(
        started,
        prompt_tokens=reported or started.prompt_tokens,
        reused_tokens=_count((usage.get("prompt_tokens_details") or {}).get("cached_tokens")),
        answer_tokens=written or None,
        notes=notes,
        cost=cost,
    )


def _count(value: object) -> int:
    """Some servers give their counts as text."""
    return int(found[0]) if (found := re.match(r"\d{1,12}", str(value))) else 0
