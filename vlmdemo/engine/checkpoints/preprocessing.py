"""Loads a checkpoint's preprocessing without its weights: a `Prompter` for text, and `Pixels` for pictures.

Building either imports torch, so they are built on first use.
"""

import tempfile
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from vlmdemo.core.errors import UserError, first_line
from vlmdemo.engine.checkpoints.checkpoint import Checkpoint
from vlmdemo.engine.checkpoints.timeouts import forbid_hub_calls
from vlmdemo.families.catalog import RELEASES
from vlmdemo.families.family import import_lock

if TYPE_CHECKING:
    from vlmdemo.families.pixels import Pixels
    from vlmdemo.families.prompt import Prompter

_SYNTHETIC_VOCAB_SIZE = 512


def load_prompter(checkpoint: Checkpoint) -> "Prompter":
    """Return the checkpoint's own prompter, or a synthetic one if its tokenizer is not downloaded.

    A synthetic prompter has the checkpoint's settings and a toy tokenizer, so its token counts for text are wrong.
    """
    with import_lock:
        if checkpoint.has_tokenizer:
            return _load_real_prompter(checkpoint)
        return _build_synthetic_prompter(checkpoint)


def load_pixels(checkpoint: Checkpoint) -> "Pixels":
    """Return the object that turns pictures into this model's input tensors, and back."""
    with import_lock:
        processor = load_prompter(checkpoint).processor if checkpoint.family.writes_prompt else None
        return checkpoint.family.pixels(processor, checkpoint.geometry)


@lru_cache(maxsize=6)
def _load_real_prompter(checkpoint: Checkpoint) -> "Prompter":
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
def _build_synthetic_prompter(checkpoint: Checkpoint) -> "Prompter":
    """Write the files of a synthetic checkpoint to a temporary folder, and load a prompter from them."""
    family = checkpoint.family
    release = checkpoint.release or next(release for release in RELEASES if release.family is family)
    decoder_shape = replace(release.decoder, vocab=_SYNTHETIC_VOCAB_SIZE)
    vision_tower_shape = release.tower
    synthetic_checkpoint = family.synthetic(checkpoint.geometry, vision_tower_shape, decoder_shape)
    with tempfile.TemporaryDirectory() as folder:
        synthetic_checkpoint.write(Path(folder))
        return family.prompter(Path(folder))
