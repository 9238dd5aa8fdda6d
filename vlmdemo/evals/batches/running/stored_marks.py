"""Reads the marks of a stored answer again, so that a corrected box format needs no new answer."""

import shlex
from collections.abc import Sequence

from vlmdemo.core.options import OPTIONS_BY_NAME
from vlmdemo.engine.checkpoints import Checkpoint
from vlmdemo.evals.batches.storage.line_marks import parse_line_marks, rebuild_visuals
from vlmdemo.evals.batches.storage.results import Line
from vlmdemo.media import Media


def reread_marks(line: Line, media: Sequence[Media], checkpoint: Checkpoint, box_format: str | None) -> Line:
    """Return the line with its marks, notes and command as they would be had it been asked with this box format."""
    formats = {"mark_format": checkpoint.mark_format or None, "box_format": box_format}
    if all(line.get(name) == value for name, value in formats.items()):
        return line
    updated = {name: value for name, value in line.items() if name not in formats}
    updated |= {name: value for name, value in formats.items() if value}

    visuals = rebuild_visuals(line, media, checkpoint)
    old_note = parse_line_marks(line, visuals, checkpoint).note
    grounded = parse_line_marks(updated, visuals, checkpoint)
    notes = [note for note in line["notes"] if note != old_note]
    updated["notes"] = [*notes, grounded.note] if grounded.note else notes
    updated["marks"] = [mark.to_record() for mark in grounded.marks]
    if line["command"]:
        updated["command"] = _replace_flag(line["command"], box_format)
    return updated


def _replace_flag(command: str, box_format: str | None) -> str:
    """Return the command that repeats an answer, with this box format or with none."""
    prefix = OPTIONS_BY_NAME["box_format"].flag + "="
    words = shlex.split(command)
    flags_end = words.index("--") if "--" in words else len(words)
    kept_words = [word for word in words[:flags_end] if not word.startswith(prefix)]
    new_flags = [prefix + box_format] if box_format else []
    return shlex.join([*kept_words, *new_flags, *words[flags_end:]])
