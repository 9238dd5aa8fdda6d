"""A `Job`, which is a checked request as the backends take it, and the steps from a request to its prompt.

The checks refuse a request that a model cannot take before any work is done. The prompt and the notes are built here
so that the local, ZeroGPU and remote backends all do it alike.

A refusal is a `ModelUnable` only if the model itself is the limit, because a batch scores that as a wrong answer.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import version
from typing import TYPE_CHECKING, Literal

from vlmdemo import __version__
from vlmdemo.core.errors import ModelUnable, UserError
from vlmdemo.core.fields import build_grammar, explain_dropped_constraints, write_instruction
from vlmdemo.core.notes import Note
from vlmdemo.core.options import Options, explain_ignored_sampling
from vlmdemo.core.settings import Settings
from vlmdemo.core.units import plural
from vlmdemo.engine.checkpoints import Checkpoint, short_name
from vlmdemo.engine.moments.plan import find_clip
from vlmdemo.families.grounding import has_clip
from vlmdemo.families.layout import Visual
from vlmdemo.families.request import TASKS, TASKS_WITH_OBJECT, Request, Turn, apply_template
from vlmdemo.media import Clip, Media

if TYPE_CHECKING:  # That module imports torch, and the command line runs these checks without it.
    from vlmdemo.families.prompt import Prompt, Prompter

# Allowances in the upper bound on a prompt's length.
_MAX_EXTRA_TOKENS_PER_MESSAGE = 100  # For what the chat template and a task's phrasing add to a message.
_FRAMING_SAFETY_FACTOR = 3  # Framing tokens, the markers and time labels around visual tokens, are only estimated.


@dataclass(frozen=True)
class Job:
    """A request with its model resolved and its inputs laid out. It can be pickled.

    There are four kinds, of which only the last two must have passed `check_request` and `check_task`:

    - "load" only loads the model.
    - "prefetch" does the work that does not depend on the last message's text, while the user still types it.
    - "answer" generates an answer.
    - "attention" computes where the model looks as it chooses the token after `answer_prefix`.
    """

    kind: Literal["load", "prefetch", "answer", "attention"]
    checkpoint: Checkpoint
    request: Request
    visuals: Sequence[Visual]  # Each of the conversation's inputs, with its layout for this model.
    answer_prefix: tuple[int, ...] = ()  # The token ids of the answer so far.
    stop_on_repeat: bool = False  # Whether to end an answer that falls into a loop.
    has_default_length: bool = False  # Whether `max_new_tokens` is our default, because the user set none.
    # Whether to compute a baseline too: the attention for a *neutral prompt*, which asks for a general description.
    # Both are then read from the middle layers only.
    relative: bool = False
    notes: tuple[Note, ...] = ()  # On the choices that were made for the user.

    @property
    def tokens_to_generate(self) -> int:
        """The most tokens that this job adds to the answer."""
        if self.kind != "answer":
            return 0
        max_answer_tokens = self.request.options.max_new_tokens or 0
        return max_answer_tokens - len(self.answer_prefix)


def check_message(text: str, file_count: int, settings: Settings) -> None:
    """Refuse a message with more text or more attachments than the settings allow."""
    if len(text) > settings.max_prompt_chars:
        raise UserError(
            f"The prompt has {len(text):,} characters; the limit is {settings.max_prompt_chars:,}. "
            "Shorten it, or raise VLMDEMO_MAX_PROMPT_CHARS."
        )
    if file_count > settings.max_attachments:
        raise UserError(
            f"The message has {file_count:,} attachments; the limit is {settings.max_attachments:,}. "
            "Remove some, use a batch, or raise VLMDEMO_MAX_ATTACHMENTS."
        )


def check_options(options: Options, settings: Settings) -> None:
    """Refuse options that exceed the settings' limits, or whose fields make no valid schema."""
    check_message(options.system, file_count=0, settings=settings)
    check_message(options.prompt_template, file_count=0, settings=settings)
    if options.fields:
        build_grammar(options.fields)  # This raises if the fields are not valid.
    if options.max_new_tokens and options.max_new_tokens > settings.max_answer_tokens:
        raise UserError(
            f"The answer length is {options.max_new_tokens:,} tokens; the limit is {settings.max_answer_tokens:,}. "
            "Lower it, or raise VLMDEMO_MAX_ANSWER_TOKENS."
        )


def check_request(request: Request, settings: Settings) -> None:
    """Run the checks that do not depend on the model."""
    check_options(request.options, settings)
    if len(request.answer_prefix) >= settings.max_answer_tokens:
        raise UserError(
            f"The answer cannot go on: it has reached the limit of {settings.max_answer_tokens:,} tokens. "
            "Ask for the rest in a new message, or raise VLMDEMO_MAX_ANSWER_TOKENS."
        )
    if request.options.fields:
        task = request.turns[-1].task
        if task and task in (*TASKS_WITH_OBJECT, "markdown"):
            raise UserError(
                f"{TASKS[task]} has its own form of answer, so it cannot have fields. Clear one of the two."
            )
    for turn in request.turns:
        files = {item.path for item in turn.media}  # The pages of a document count as one file.
        check_message(turn.text, len(files), settings)


def check_task(checkpoint: Checkpoint, turns: Sequence[Turn]) -> None:
    """Refuse the last turn's task if the model cannot do it, or if the conversation lacks what it needs."""
    question = turns[-1]
    task = question.task
    if task is None:
        return
    if task not in TASKS:
        raise UserError(f"The task is {task!r}; it must be one of {', '.join(TASKS)}.")
    if reason := checkpoint.why_not(task):
        raise ModelUnable(reason)
    media = [item for turn in turns for item in turn.media]
    if task == "track" and not has_clip(media):
        raise UserError("Track needs a video. Attach one, or choose Point.")
    if question.is_search:
        find_clip(turns)  # This raises unless there is one.
        if not question.text.strip("?.! \t\r\n"):
            raise UserError(f"{TASKS[task]} needs a thing or an event to look for. Name it, such as: a red car")
    if question.is_conversion:
        check_pages(question.media or media)
    if not media:
        raise UserError(f"{TASKS[task]} needs an image or a video. Attach one first.")
    if task in TASKS_WITH_OBJECT and not question.text.strip():
        raise UserError(f"{TASKS[task]} needs an object. Name it, such as: red cars")


def check_pages(media: Sequence[Media]) -> None:
    """Refuse to convert anything but pictures and the pages of documents."""
    if not media:
        raise UserError("To Markdown needs a document or a picture. Attach one first.")
    for item in media:
        if isinstance(item, Clip):
            raise UserError(
                f"To Markdown converts documents and pictures, and {item.path.name} is a video. "
                "Remove it, or choose Read text."
            )


def check_length(checkpoint: Checkpoint, prompt_tokens: int, visual_tokens: int) -> None:
    """Refuse a prompt that leaves no room for an answer in the model's context window."""
    context_tokens = checkpoint.geometry.context
    if prompt_tokens < context_tokens:
        return
    if visual_tokens > context_tokens // 10:  # The inputs take enough room that shrinking them would help.
        advice = "Lower the budget, remove some attachments"
    else:
        advice = "Shorten the text, undo the long message"
    raise ModelUnable(
        f"This conversation takes at least {prompt_tokens:,} tokens ({visual_tokens:,} of them visual), and "
        f"{short_name(checkpoint.id)} has room for {context_tokens:,}. {advice}, or start a new conversation."
    )


def apply_prompt_options(request: Request) -> Request:
    """Return the request with the option `prompt_template` applied, and with a sentence that asks for any fields."""
    *history, question = apply_template(request.turns, request.options.prompt_template)
    if request.options.fields:
        question = question.wrap_text(after=f"\n{write_instruction(request.options.fields)}")
    return replace(request, turns=(*history, question))


def build_prompt(
    checkpoint: Checkpoint, prompter: "Prompter", turns: Sequence[Turn], visuals: Sequence[Visual], system: str
) -> "Prompt":
    """Return the tokenized prompt, with tasks in the family's own words. Refuse one that is too long."""
    phrased_turns, phrased_system = checkpoint.phrase_tasks(turns, system)
    prompt = prompter.build(phrased_turns, visuals, phrased_system)
    # `prompt.ids` has a slot for every visual token, but only those that pruning keeps take up context.
    text_tokens = len(prompt.ids) - len(prompt.slots)
    visual_tokens = sum(visual.tokens for visual in visuals)
    check_length(checkpoint, text_tokens + visual_tokens, visual_tokens)
    return prompt


def estimate_max_prompt_tokens(
    checkpoint: Checkpoint, turns: Sequence[Turn], visuals: Sequence[Visual], system: str
) -> int:
    """Return a generous upper bound on the prompt's length, without a tokenizer."""
    texts = [system, *(turn.text for turn in turns)]
    text_bytes = sum(len(text.encode(errors="replace")) for text in texts)  # No token is shorter than a byte.
    extra_tokens = _MAX_EXTRA_TOKENS_PER_MESSAGE * len(texts)
    visual_tokens = sum(visual.tokens for visual in visuals)
    framing_tokens = sum(checkpoint.geometry.estimate_framing_tokens(visual.layout) for visual in visuals)
    return text_bytes + extra_tokens + visual_tokens + _FRAMING_SAFETY_FACTOR * framing_tokens


def collect_notes(visuals: Sequence[Visual], options: Options) -> tuple[Note, ...]:
    """Return the notes for an answer's `Started` event: those on each input, and on options that lack their effect."""
    notes = []
    for visual in visuals:
        notes += [Note(note.kind, f"{visual.media.name}: {note}") for note in visual.notes]
    for explanation in (explain_ignored_sampling(options), explain_dropped_constraints(options.fields)):
        if explanation:
            notes.append(Note("settings", explanation))
    return tuple(notes)


def note_frame_gaps(request: Request, visuals: Sequence[Visual]) -> list[Note]:
    """Return a note for each clip whose frames are too far apart for a question to be safe. A search needs none.

    Only the latest message that has files counts, since the question is taken to be about those.
    """
    if request.turns[-1].is_search:
        return []
    latest_count = next((len(turn.media) for turn in reversed(request.turns) if turn.media), 0)
    notes = []
    for visual in visuals[len(visuals) - latest_count :]:
        if visual.has_gaps:
            text = (
                f"The model got only {plural(len(visual.layout.frames), 'frame')} of {visual.media.name}, with up to "
                f"{visual.longest_gap_s:,.1f} s unseen at a time. Anything briefer can be missed, so times, counts "
                "and “it is not there” may be wrong."
            )
            notes.append(Note("gaps", text))
    return notes


@cache
def read_versions(*libraries: str) -> tuple[tuple[str, str], ...]:
    """Return the name and version of vlmdemo, and then of each of these installed libraries."""
    library_versions = [(name, version(name)) for name in libraries]
    return (("vlmdemo", __version__), *library_versions)
