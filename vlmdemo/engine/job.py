"""A checked request, as the local, ZeroGPU and remote backends take it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import version
from typing import Literal

from vlmdemo import __version__
from vlmdemo.core.errors import Unable, UserError
from vlmdemo.core.fields import grammar_of, instruction
from vlmdemo.core.notes import Note
from vlmdemo.core.options import Options, explain_ignored_sampling
from vlmdemo.core.settings import Settings
from vlmdemo.engine.checkpoints import Checkpoint, short_name
from vlmdemo.families.grounding import has_clip
from vlmdemo.families.layout import Visual
from vlmdemo.families.prompt import Prompt, Prompter
from vlmdemo.families.request import TASKS, TASKS_WITH_OBJECT, Request, Turn, apply_template


def check_message(text: str, files: int, settings: Settings) -> None:
    if len(text) > settings.max_prompt_chars:
        raise UserError(
            f"The prompt has {len(text):,} characters; the limit is {settings.max_prompt_chars:,}. "
            "Shorten it, or raise VLMDEMO_MAX_PROMPT_CHARS."
        )
    if files > settings.max_attachments:
        raise UserError(
            f"The message has {files:,} attachments; the limit is {settings.max_attachments:,}. "
            "Remove some, use a batch, or raise VLMDEMO_MAX_ATTACHMENTS."
        )


def check_options(options: Options, settings: Settings) -> None:
    check_message(options.system, 0, settings)
    check_message(options.prompt_template, 0, settings)
    if options.fields:
        grammar_of(options.fields)
    if options.max_new_tokens and options.max_new_tokens > settings.max_answer_tokens:
        raise UserError(
            f"The answer length is {options.max_new_tokens:,} tokens; the limit is {settings.max_answer_tokens:,}. "
            "Lower it, or raise VLMDEMO_MAX_ANSWER_TOKENS."
        )


def check_limits(request: Request, settings: Settings) -> None:
    check_options(request.options, settings)
    if len(request.answer_prefix) >= settings.max_answer_tokens:
        raise UserError(
            f"The answer cannot go on: it has reached the limit of {settings.max_answer_tokens:,} tokens. "
            "Ask for the rest in a new message, or raise VLMDEMO_MAX_ANSWER_TOKENS."
        )
    if request.options.fields and (task := request.turns[-1].task) in TASKS_WITH_OBJECT:
        raise UserError(f"{TASKS[task]} has its own form of answer, so it cannot have fields. Clear one of the two.")
    for turn in request.turns:
        check_message(turn.text, len({item.path for item in turn.media}), settings)


def check_task(checkpoint: Checkpoint, turns: Sequence[Turn]) -> None:
    last, media = turns[-1], [item for turn in turns for item in turn.media]
    if last.task is None:
        return
    if last.task not in TASKS:
        raise UserError(f"The task is {last.task!r}; it must be one of {', '.join(TASKS)}.")
    if reason := checkpoint.why_not(last.task):
        raise Unable(reason)
    if last.task == "track" and not has_clip(media):
        raise UserError("Track needs a video. Attach one, or choose Point.")
    if not media:
        raise UserError(f"{TASKS[last.task]} needs an image or a video. Attach one first.")
    if last.task in TASKS_WITH_OBJECT and not last.text.strip():
        raise UserError(f"{TASKS[last.task]} needs an object. Name it, such as: red cars")


def check_length(checkpoint: Checkpoint, tokens: int, visual_tokens: int) -> None:
    context = checkpoint.geometry.context
    if tokens >= context:
        ways = "Shorten the text, undo the long message"
        if visual_tokens > context // 10:
            ways = "Lower the budget, remove some attachments"
        raise Unable(
            f"This conversation takes at least {tokens:,} tokens ({visual_tokens:,} of them visual), and "
            f"{short_name(checkpoint.id)} has room for {context:,}. {ways}, or start a new conversation."
        )


def apply_prompt_options(request: Request) -> Request:
    """With its column's own prompt, and any fields asked for in words."""
    *earlier, last = apply_template(request.turns, request.options.prompt_template)
    if fields := request.options.fields:
        last = last.wrap_text(after=f"\n{instruction(fields)}")
    return replace(request, turns=(*earlier, last))


def build_prompt(
    checkpoint: Checkpoint, prompter: Prompter, turns: Sequence[Turn], visuals: Sequence[Visual], system: str
) -> Prompt:
    """Refuses one that is too long."""
    worded, system = checkpoint.family.grounding.phrase_tasks(turns, system)
    prompt, kept = prompter.build(worded, visuals, system), sum(visual.tokens for visual in visuals)
    check_length(checkpoint, len(prompt.ids) - len(prompt.slots) + kept, kept)
    return prompt


def estimate_max_prompt_tokens(
    checkpoint: Checkpoint, turns: Sequence[Turn], visuals: Sequence[Visual], system: str
) -> int:
    """A generous bound on the prompt's length that needs no tokenizer: no token is shorter than a byte."""
    text = sum(len(each.encode(errors="replace")) + 100 for each in (system, *(turn.text for turn in turns)))
    return text + sum(
        visual.tokens + 3 * checkpoint.geometry.estimate_framing_tokens(visual.layout) for visual in visuals
    )


def collect_notes(visuals: Sequence[Visual], options: Options) -> tuple[Note, ...]:
    notes = [Note(note.kind, f"{visual.media.name}: {note}") for visual in visuals for note in visual.notes]
    if explanation := explain_ignored_sampling(options):
        notes.append(Note("settings", explanation))
    return tuple(notes)


@cache
def read_versions(*libraries: str) -> tuple[tuple[str, str], ...]:
    return ("vlmdemo", __version__), *((name, version(name)) for name in libraries)


@dataclass(frozen=True)
class Job:
    """Picklable, and checked already."""

    kind: Literal["load", "prefetch", "answer", "attention"]
    checkpoint: Checkpoint
    request: Request
    visuals: Sequence[Visual]
    answer_prefix: tuple[int, ...] = ()  # the answer so far: to go on from, or to find the next token's attention
    stop_on_repeat: bool = False
    has_default_length: bool = False  # the user set none
    relative: bool = False  # attention is that of the middle layers, and comes with a neutral prompt's

    @property
    def tokens_to_generate(self) -> int:
        """The most that it generates."""
        return (self.request.options.max_new_tokens or 0) - len(self.answer_prefix) if self.kind == "answer" else 0
