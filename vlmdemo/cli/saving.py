"""Writing the pictures that `inspect --out` and `ask --out` produce. Each function returns the file's path."""

import hashlib
import re
from pathlib import Path

from PIL import Image

from vlmdemo.core.errors import UserError
from vlmdemo.engine.checkpoints import short_name
from vlmdemo.families.layout import Visual
from vlmdemo.views.images import encode_png
from vlmdemo.views.sheet import paint_tiles_sheet

_MAX_NAME_PART_CHARS = 24


def save_tiles(visual: Visual, model: str, folder: Path, pruning_mask: bytes | None = None) -> str:
    """Save the picture that shows how this model tiles the input. `pruning_mask` has a 1 for each token kept."""
    model_name = short_name(model)
    return save_picture(paint_tiles_sheet(visual, model_name, pruning_mask), folder, visual.media.name, model_name)


def save_picture(image: Image.Image, folder: Path, *name_parts: str) -> str:
    return save_file(encode_png(image), folder, ".png", *name_parts)


def save_file(content: bytes, folder: Path, suffix: str, *name_parts: str) -> str:
    """Save a file whose name has these parts and a hash of its content, so that it overwrites no other."""
    stem = "-".join(re.sub(r"[^\w.-]+", "_", part)[:_MAX_NAME_PART_CHARS] for part in name_parts)
    digest = hashlib.sha256(content).hexdigest()[:10]
    path = (folder / f"{stem}-{digest}{suffix}").absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        raise UserError(f"--out {folder} cannot be written to ({error.strerror}). Name another folder.") from error
    return str(path)
