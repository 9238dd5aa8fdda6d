"""A checkpoint's processors without its weights. Building one imports torch, so they are built on first use."""

import tempfile
import threading
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from vlmdemo.core.errors import UserError, first_line
from vlmdemo.engine.checkpoints.checkpoint import Checkpoint
from vlmdemo.engine.checkpoints.timeouts import forbid_hub_calls
from vlmdemo.families.catalog import RELEASES

if TYPE_CHECKING:
    from vlmdemo.families.pixels import Pixels
    from vlmdemo.families.prompt import Prompter

_BUILDING = threading.RLock()  # transformers' lazy imports are not safe on two threads at once


def load_prompter(checkpoint: Checkpoint) -> "Prompter":
    """Its own if its tokenizer is here, or else one built from its settings, which counts text wrongly."""
    with _BUILDING:
        return _own_prompter(checkpoint) if checkpoint.has_tokenizer else _synthetic_prompter(checkpoint)


def load_pixels(checkpoint: Checkpoint) -> "Pixels":
    with _BUILDING:
        processor = load_prompter(checkpoint).processor if checkpoint.family.writes_prompt else None
        return checkpoint.family.pixels(processor, checkpoint.geometry)


@lru_cache(maxsize=6)
def _own_prompter(checkpoint: Checkpoint) -> "Prompter":
    assert checkpoint.folder is not None
    try:
        with forbid_hub_calls():
            return checkpoint.family.prompter(checkpoint.folder)
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"The tokenizer or processor of {checkpoint.id} cannot be read ({first_line(error)}). Download it again."
        ) from error


@lru_cache(maxsize=16)
def _synthetic_prompter(checkpoint: Checkpoint) -> "Prompter":
    family = checkpoint.family
    release = checkpoint.release or next(each for each in RELEASES if each.family is family)
    with tempfile.TemporaryDirectory() as folder:
        family.synthetic(checkpoint.geometry, release.tower, replace(release.decoder, vocab=512)).write(Path(folder))
        return family.prompter(Path(folder))
