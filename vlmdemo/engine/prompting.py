"""A request's prompt, and what an answer says about how it was made."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from importlib.metadata import version

from vlmdemo import __version__
from vlmdemo.core.fields import instruction
from vlmdemo.core.notes import Note
from vlmdemo.core.options import Options
from vlmdemo.engine.checkpoints import Checkpoint
from vlmdemo.engine.checks import check_length
from vlmdemo.families.layout import Visual
from vlmdemo.families.prompt import Prompt, Prompter
from vlmdemo.families.request import Request, Turn, apply_template


def as_sent(request: Request) -> Request:
    """With its column's own prompt, and any fields asked for in words."""
    *earlier, last = apply_template(request.turns, request.options.wording)
    if fields := request.options.fields:
        last = last.wrap_text(after=f"\n{instruction(fields)}")
    return replace(request, turns=(*earlier, last))


def build_prompt(
    checkpoint: Checkpoint, prompter: Prompter, turns: Sequence[Turn], visuals: Sequence[Visual], system: str
) -> Prompt:
    """Refuses one that is too long."""
    worded, system = checkpoint.family.grounding.worded(turns, system)
    prompt, kept = prompter.build(worded, visuals, system), sum(visual.tokens for visual in visuals)
    check_length(checkpoint, len(prompt.ids) - len(prompt.slots) + kept, kept)
    return prompt


def most_tokens(checkpoint: Checkpoint, turns: Sequence[Turn], visuals: Sequence[Visual], system: str) -> int:
    """A generous bound on the prompt's length that needs no tokenizer: no token is shorter than a byte."""
    text = sum(len(each.encode(errors="replace")) + 100 for each in (system, *(turn.text for turn in turns)))
    return text + sum(visual.tokens + 3 * checkpoint.geometry.framing_tokens(visual.layout) for visual in visuals)


def notes_of(visuals: Sequence[Visual], options: Options) -> tuple[Note, ...]:
    notes = [Note(note.kind, f"{visual.media.name}: {note}") for visual in visuals for note in visual.notes]
    sampling = options.sampling
    if not sampling.temperature and (sampling.top_k or sampling.top_p < 1):
        notes.append(Note("settings", "This answer is greedy: top-k and top-p apply only with a temperature above 0."))
    return tuple(notes)


@cache
def versions_of(*libraries: str) -> tuple[tuple[str, str], ...]:
    return ("vlmdemo", __version__), *((name, version(name)) for name in libraries)
