"""The backend for models on a server. Its answers do not wait for this machine's device.

`body.py` builds the request, and `stream.py` sends it. This module turns the server's chunks into the same events that
a local model gives, and checks the server's token count against the layouts that the user is shown.
"""

import re
import time
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from vlmdemo.core.errors import ModelUnable, UserError
from vlmdemo.core.notes import Note
from vlmdemo.core.settings import Server
from vlmdemo.engine.answer import REMOTE, Event, Finish, Finished, Progress, Started, Token
from vlmdemo.engine.background import POLL_S, run_with_progress
from vlmdemo.engine.checkpoints import Checkpoint
from vlmdemo.engine.checkpoints.preprocessing import load_prompter
from vlmdemo.engine.defaults import PLAIN_ANSWER_TOKENS, choose_seed, is_thinking_model, render_sample_prompt
from vlmdemo.engine.job import Job, build_prompt, collect_notes, estimate_max_prompt_tokens, read_versions
from vlmdemo.engine.reasoning import CLOSE_REASONING, OPEN_REASONING
from vlmdemo.engine.remote import ollama
from vlmdemo.engine.remote.body import build_request_body, drop_unsendable_options
from vlmdemo.engine.remote.errors import BadRequest, BrokeOff
from vlmdemo.engine.remote.refusals import drop_refused
from vlmdemo.engine.remote.tokenizers import TokenizerDownloads
from vlmdemo.engine.repetition import stop_at_repetition
from vlmdemo.families.files import read_template
from vlmdemo.families.layout import Visual
from vlmdemo.families.other.hosted import TOKENS_PER_PRICE
from vlmdemo.families.request import Request

_FAILURE_REASONS = ("abort", "error", "content_filter")
# Any other reason that a server gives, such as eos or end_turn, is an answer's proper end.
_FINISH_BY_REASON: dict[str, Finish] = {
    "length": "length",
    "max_tokens": "length",
    "model_length": "context",
    "repetition": "repeat",
}
_MAX_ATTEMPTS_IF_BROKEN_OFF = 3

# By how much a server's count of the prompt may differ from our tokenizer's.
_LINE_BREAK_TOLERANCE_TOKENS = 2  # It is allowed once for the prompt, and once for each input.
_MESSAGE_TOLERANCE_TOKENS = 12  # For each picture, since Ollama makes each a message of its own.
# For a rough count when the tokenizer is not here.
_CHARS_PER_TOKEN = 4
_TEMPLATE_CHARS_PER_TURN = 20
_MIN_CHARS_PER_TEMPLATE_TOKEN = 2


class _PromptEstimate(NamedTuple):
    """What can be told about the prompt before the server has seen it."""

    tokens: int
    plausible_tokens: range  # The server's counts that would agree with our layouts.
    reasoning_open: bool


class RemoteBackend:
    """Answers jobs whose models run on servers."""

    def __init__(self) -> None:
        self._tokenizers = TokenizerDownloads()

    def answer(self, job: Job) -> Generator[Event, None, None]:
        """Yield the job's events. An answer that breaks off is asked for again, unless the caller has a part of it."""
        for attempt in range(1, _MAX_ATTEMPTS_IF_BROKEN_OFF + 1):
            events = self._ask_server(job)
            if job.stop_on_repeat:
                events = stop_at_repetition(events)
            if job.request.is_batch_cell:  # Nobody watches a cell being written.
                events = _hold_back_answer(events)
            has_passed_text_on = False
            try:
                with closing(events):
                    for event in events:
                        has_passed_text_on = has_passed_text_on or isinstance(event, Token)
                        yield event
                return
            except BrokeOff:
                if has_passed_text_on or attempt == _MAX_ATTEMPTS_IF_BROKEN_OFF:
                    raise

    def _ask_server(self, job: Job) -> Generator[Event, None, None]:
        """Send the job to its server, and yield the answer's events. `Started` comes again with the token counts."""
        server = job.checkpoint.server
        options = job.request.options
        assert server
        if job.answer_prefix:  # It is from a saved answer, made before this name stood for a server.
            raise UserError(f"{job.checkpoint.id} runs on a server, which cannot continue an answer. Retry instead.")
        options, option_notes = drop_unsendable_options(options, server)

        checkpoint = yield from self._tokenizers.add_tokenizer(job.checkpoint)
        request = replace(job.request, options=replace(options, seed=choose_seed(options)))
        request = _escape_special_tokens(checkpoint, request)
        # Plan again, since the download may have changed the checkpoint. This machine's device plays no part.
        visuals = checkpoint.plan(request.media, request.options, device_kind="")
        estimate = _estimate_prompt(checkpoint, request, visuals)
        started = _make_started(checkpoint, request, visuals, estimate)
        # The event reports the options without the escaping and without a seed that was drawn at random.
        started = replace(started, options=options, notes=(*job.notes, *started.notes, *option_notes))

        build_body = partial(build_request_body, checkpoint, request, visuals, _limit_answer(job, checkpoint, estimate))
        body = yield from run_with_progress(build_body, Progress("Preparing the request"))
        yield started

        reply = yield from _read_reply(checkpoint, body, job.has_default_length)
        if reply.is_from_ollama:
            picture_count = sum(visual.layout.group_count for visual in visuals)
            text_tokens = estimate.tokens - started.visual_tokens
            reply.notes += ollama.note_dropped_pictures(server, picture_count, text_tokens, started.visual_tokens)
        started = replace(started, notes=(*started.notes, *reply.notes))
        yield _apply_usage(started, reply.usage, estimate, server)
        yield Finished(_FINISH_BY_REASON.get(reply.finish_reason or "", "stop"))


def _hold_back_answer(events: Generator[Event, None, None]) -> Generator[Event, None, None]:
    """Pass progress on as it comes, and the other events only once the answer has ended."""
    held_events = []
    last_yield_at = time.monotonic()
    with closing(events):
        for event in events:
            if isinstance(event, Progress):
                yield event
                continue
            held_events.append(event)
            if time.monotonic() - last_yield_at > POLL_S:  # Yielding gives the caller a chance to stop.
                yield Progress("Answering")
                last_yield_at = time.monotonic()
    yield from held_events


def build_job_body(job: Job) -> dict[str, Any]:
    """Return the arguments for `chat.completions.create` with which the job would be sent now, but for `stream`.

    The pictures are in it, encoded as they are sent, and what the model is known to refuse is left out. Nothing is
    downloaded or sent, and no seed is drawn. A checkpoint with no server is named by its repository.
    """
    checkpoint = job.checkpoint
    server = checkpoint.server
    request = job.request
    if server:
        options, _ = drop_unsendable_options(request.options, server)
        request = replace(request, options=options)
    request = _escape_special_tokens(checkpoint, request)
    visuals = checkpoint.plan(request.media, request.options, device_kind="")
    max_tokens = _limit_answer(job, checkpoint, _estimate_prompt(checkpoint, request, visuals))
    body = build_request_body(checkpoint, request, visuals, max_tokens, report=lambda _progress: None)
    return drop_refused(server, body) if server else body


def _limit_answer(job: Job, checkpoint: Checkpoint, estimate: _PromptEstimate) -> int:
    """Return the job's answer length, or what the model's context has room for if that is less."""
    max_new_tokens = job.request.options.max_new_tokens
    assert max_new_tokens  # The engine has filled in its default.
    return min(max_new_tokens, checkpoint.geometry.context - estimate.plausible_tokens.start)


class _Reply:
    """Collects a server's reply, chunk by chunk."""

    def __init__(self) -> None:
        self.finish_reason: str | None = None
        self.usage: dict[str, Any] = {}  # The server's token counts.
        self.notes: list[Note] = []
        self.has_end_mark = False
        self.has_text = False
        self.is_from_ollama = False
        self._is_reasoning = False

    def add_chunk(self, chunk: dict[str, Any]) -> list[str]:
        """Take in a chunk, and return its pieces of text.

        A server sends reasoning in a field of its own. Here it is put back between tags, as a local model writes it.
        """
        self.usage = chunk.get("usage") or self.usage
        self.has_end_mark = chunk.get("done", False)  # `stream.py` turns the [DONE] line into such a chunk.
        if chunk.get("system_fingerprint") == ollama.FINGERPRINT:
            self.is_from_ollama = True
        choices = chunk.get("choices")
        if not choices:
            return []
        choice = choices[0]
        self.finish_reason = choice.get("finish_reason") or self.finish_reason
        delta = choice.get("delta") or choice.get("message") or {}  # A reply that is not streamed has a message.

        pieces = []
        reasoning = _extract_text(delta.get("reasoning") or delta.get("reasoning_content"))
        if reasoning:
            pieces.append(reasoning if self._is_reasoning else OPEN_REASONING + reasoning)
            self._is_reasoning = True
        content = _extract_text(delta.get("content") or delta.get("refusal"))
        if content:
            pieces.append(CLOSE_REASONING + content if self._is_reasoning else content)
            self._is_reasoning = False
        if pieces:
            self.has_text = True
        return pieces

    def check_complete(self, model: str) -> None:
        """Raise an error if the server ended the answer with a failure, or never said that it had ended."""
        if self.finish_reason in _FAILURE_REASONS:
            error_type = ModelUnable if self.finish_reason == "content_filter" else BrokeOff
            raise error_type(f"The server of {model} ended the answer for the reason {self.finish_reason}. Retry.")
        if not (self.finish_reason or self.has_end_mark):
            raise BrokeOff(f"The server of {model} broke off in mid-answer. Retry.")


def _extract_text(content: Any) -> str:
    """Return the text of a message's content, which may be a string, a part with a `text`, or a list of those."""
    if isinstance(content, list):
        return "".join(_extract_text(part) for part in content)
    if isinstance(content, dict):
        return _extract_text(content.get("text"))
    return str(content or "")


def _read_reply(
    checkpoint: Checkpoint, body: dict[str, Any], has_default_length: bool
) -> Generator[Progress | Token, None, _Reply]:
    """Send the request, yield progress and the answer's text as they come, and return the rest of the reply."""
    reply = _Reply()
    progress = Progress("Waiting for the server")
    sent_at = time.perf_counter()
    with closing(_send_request(checkpoint, body, has_default_length)) as arrivals:
        for arrived_at, item in arrivals:
            if isinstance(item, dict):
                for text in reply.add_chunk(item):
                    yield Token(id=None, text=text, seconds=arrived_at - sent_at)
            elif isinstance(item, Note):
                reply.notes.append(item)
            elif isinstance(item, Progress):  # The request is sent, or sent again, so the clock starts here.
                progress = item
                sent_at = arrived_at
                yield progress
            else:  # Nothing has come. Yielding gives the caller a chance to stop.
                yield progress
    reply.check_complete(checkpoint.id)
    if not reply.has_text:  # An empty token records how long the answer took.
        yield Token(id=None, text="", seconds=time.perf_counter() - sent_at)
    return reply


def _send_request(checkpoint: Checkpoint, body: dict[str, Any], has_default_length: bool) -> Generator[Any, None, None]:
    """Yield each `Arrival` from the server. If it refuses a long default answer length, ask again without one."""
    from vlmdemo.engine.remote.stream import stream_reply  # OpenAI's client takes a second to import.

    try:
        yield from stream_reply(checkpoint, body)
    except BadRequest:
        if not has_default_length or body["max_tokens"] <= PLAIN_ANSWER_TOKENS:
            raise
        # A server that was started with a short context refuses our long default. With no limit, it allows what fits.
        body_without_limit = {name: value for name, value in body.items() if name != "max_tokens"}
        yield from stream_reply(checkpoint, body_without_limit)


def _escape_special_tokens(checkpoint: Checkpoint, request: Request) -> Request:
    """Return the request with its texts escaped, so that the server does not read any of them as a special token."""
    if not checkpoint.family.writes_prompt:
        return request
    escape = load_prompter(checkpoint).safe_tokenizer.escape_for_other_tokenizer
    turns = tuple(turn.map_texts(escape) for turn in request.turns)
    options = replace(request.options, system=escape(request.options.system))
    return replace(request, turns=turns, options=options)


def _estimate_prompt(checkpoint: Checkpoint, request: Request, visuals: Sequence[Visual]) -> _PromptEstimate:
    """Count the prompt with the model's tokenizer if that is here, and otherwise from its number of characters."""
    system = request.options.system
    if checkpoint.family.writes_prompt and checkpoint.has_tokenizer:
        prompt = build_prompt(checkpoint, load_prompter(checkpoint), request.turns, visuals, system)
        tokens = len(prompt.ids)
        tolerance = _LINE_BREAK_TOLERANCE_TOKENS * (1 + len(visuals))
        max_prompt_tokens = tokens + tolerance
        if checkpoint.geometry.server_api != "vllm":
            picture_count = sum(visual.layout.group_count for visual in visuals)  # A clip is sent as its frames.
            max_prompt_tokens += _MESSAGE_TOLERANCE_TOKENS * picture_count
        return _PromptEstimate(tokens, range(tokens - tolerance, max_prompt_tokens + 1), prompt.reasoning_open)

    visual_tokens = sum(visual.tokens for visual in visuals)
    framing_tokens = sum(checkpoint.geometry.estimate_framing_tokens(visual.layout) for visual in visuals)
    text_chars = len(system) + sum(len(turn.text) + _TEMPLATE_CHARS_PER_TURN for turn in request.turns)
    template_chars = _count_template_chars(checkpoint)
    tokens = visual_tokens + framing_tokens + (text_chars + template_chars) // _CHARS_PER_TOKEN
    max_prompt_tokens = estimate_max_prompt_tokens(checkpoint, request.turns, visuals, system)
    max_prompt_tokens += template_chars // _MIN_CHARS_PER_TEMPLATE_TOKEN
    return _PromptEstimate(tokens, range(visual_tokens, max_prompt_tokens), is_thinking_model(checkpoint))


def _count_template_chars(checkpoint: Checkpoint) -> int:
    """Return the length of what another model's chat template adds, which may be a long default system prompt."""
    if checkpoint.family.writes_prompt or checkpoint.folder is None:
        return 0
    chat_template = read_template(checkpoint.folder)
    return len(render_sample_prompt(chat_template)) if chat_template else 0


def _make_started(
    checkpoint: Checkpoint, request: Request, visuals: Sequence[Visual], estimate: _PromptEstimate
) -> Started:
    return Started(
        model=checkpoint.id,
        precision=REMOTE,
        weights_bytes=0,
        prompt_tokens=estimate.tokens if checkpoint.geometry.is_exact else 0,
        visual_tokens=sum(visual.tokens for visual in visuals),
        budget=checkpoint.resolve_budget(request.options.budget, device_kind=""),
        seed=request.options.seed,
        reasoning_open=estimate.reasoning_open,
        notes=collect_notes(visuals, request.options),
        source=checkpoint.source,
        device="a server",
        visuals=tuple(visuals),
        family=checkpoint.family.model_types[0],
        mark_format=checkpoint.mark_format,
        settings_file=checkpoint.settings_file,
        versions=read_versions("openai", "pillow", "av"),
    )


def _apply_usage(started: Started, usage: dict[str, Any], estimate: _PromptEstimate, server: Server) -> Started:
    """Return the event with the server's token counts and the cost, and with a note if the counts are not plausible."""
    prompt_tokens = _parse_count(usage.get("prompt_tokens"))
    answer_tokens = _parse_count(usage.get("completion_tokens"))
    prompt_details = usage.get("prompt_tokens_details") or {}
    notes = list(started.notes)

    if _can_check_count(started) and prompt_tokens and prompt_tokens not in estimate.plausible_tokens:
        notes.append(_note_other_count(started, prompt_tokens, estimate))

    cost = None
    if server.price_in is not None and server.price_out is not None:
        if prompt_tokens:
            cost = (prompt_tokens * server.price_in + answer_tokens * server.price_out) / TOKENS_PER_PRICE
        else:
            notes.append(Note("settings", "The server gave no token counts, so the cost is unknown."))

    return replace(
        started,
        prompt_tokens=prompt_tokens or started.prompt_tokens,
        reused_tokens=_parse_count(prompt_details.get("cached_tokens")),
        answer_tokens=answer_tokens or None,
        notes=tuple(notes),
        cost=cost,
    )


def _can_check_count(started: Started) -> bool:
    """Tell whether there are inputs, and the tokens of each are known and not only estimated."""
    return bool(started.visuals) and all(visual.tokens for visual in started.visuals) and not started.is_estimated


def _note_other_count(started: Started, prompt_tokens: int, estimate: _PromptEstimate) -> Note:
    """Return a note on a server's count that disagrees with our layouts, with its likely causes."""
    is_shorter = prompt_tokens < estimate.plausible_tokens.start
    text = (
        f"The server cut the input differently: it counted {prompt_tokens:,} prompt tokens where the tiles shown "
        f"come to about {estimate.tokens:,}."
    )
    if is_shorter and any(visual.layout.is_video for visual in started.visuals):
        text += " It may prune video, as vLLM does with --video-pruning-rate, or its processor has other settings."
    else:
        text += " Its processor has other settings, or it ignores the budget."
    if is_shorter:
        text += " It may also have cut the prompt to fit its context."
    return Note("server_layout", text)


def _parse_count(value: object) -> int:
    """Return a token count, which some servers give as text, or 0 if it is missing or not a number."""
    digits = re.match(r"\d{1,12}", str(value))
    return int(digits[0]) if digits else 0
