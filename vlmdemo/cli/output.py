"""Results go to standard output; progress, notes and errors to standard error."""

import hashlib
import json
import re
import shutil
import sys
from pathlib import Path
from typing import Any

from PIL import Image

from vlmdemo.core.errors import UserError
from vlmdemo.engine.answer import Progress

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """A model's or a file name's escape codes must not steer the terminal."""
    return _CONTROL.sub("\ufffd", text)


class Output:
    def __init__(self, as_json: bool) -> None:
        self.as_json = as_json
        self.failed = False
        self.script = ""  # that of the last answer, for `ask --code`
        self._progress = ""

    def result(self, record: dict[str, Any], text: str) -> None:
        self.end_progress()
        print(json.dumps(record) if self.as_json else printable(text), flush=True)

    def note(self, text: str) -> None:
        self.end_progress()
        print(printable(text), file=sys.stderr)

    def failure(self, error: UserError, **about: Any) -> None:
        self.failed = True
        self.note(f"vlmdemo: {error}")
        if self.as_json:
            self.result(about | {"error": str(error)}, "")

    def progress(self, progress: Progress, bar: bool = False) -> None:
        """One line redrawn on a terminal; in a log, a line for each stage."""
        stage = progress.message.partition(":")[0]
        if sys.stderr.isatty():
            share = "" if progress.fraction is None else f" ({progress.fraction:.0%})"
            drawn = f"[{'#' * round(20 * (progress.fraction or 0)):<20}] {progress.message}"
            line = printable(drawn if bar else progress.message + share)[: shutil.get_terminal_size().columns - 1]
            print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)
        elif stage != self._progress:
            print(printable(progress.message), file=sys.stderr)
        self._progress = stage

    def end_progress(self) -> None:
        if self._progress and sys.stderr.isatty():
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
        self._progress = ""


def save_picture(image: Image.Image, folder: Path, *name: str) -> str:
    from vlmdemo.views.images import encode_png

    return save_file(encode_png(image), folder, ".png", *name)


def save_file(content: bytes, folder: Path, suffix: str, *name: str) -> str:
    """Named after its content too, so that no other file ever overwrites it."""
    stem = "-".join(re.sub(r"[^\w.-]+", "_", part)[:24] for part in name)
    path = (folder / f"{stem}-{hashlib.sha256(content).hexdigest()[:10]}{suffix}").absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        raise UserError(f"--out {folder} cannot be written to ({error.strerror}). Name another folder.") from error
    return str(path)
