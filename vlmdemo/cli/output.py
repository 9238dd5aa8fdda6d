"""What the commands print. Results go to standard output, and progress, notes and errors to standard error."""

import json
import re
import shutil
import sys
from typing import Any

from vlmdemo.core.errors import UserError
from vlmdemo.engine.answer import Progress

# All control characters but tab and newline, and lone surrogates, which cannot be encoded.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_ERASE_LINE = "\r\x1b[K"
_BAR_WIDTH = 20


def printable(text: str) -> str:
    """Replace the text's control characters, with which a model or a file's name could steer the terminal."""
    return _UNPRINTABLE.sub("\ufffd", text)


class Output:
    """The output of one command, as text or, with --json, as one JSON object a line."""

    def __init__(self, as_json: bool) -> None:
        self.as_json = as_json
        self.failed = False  # Whether `failure` has been called, so that the exit status is 1.
        self._stage = ""  # The stage of the latest progress line. Any other output clears it.
        self._announcement = ""

    def result(self, record: dict[str, Any], text: str) -> None:
        """Print one result: the record with --json, and otherwise the text."""
        self.end_progress()
        print(json.dumps(record) if self.as_json else printable(text), flush=True)

    def write(self, text: str) -> None:
        """Print a piece of a text to standard output."""
        self.end_progress()
        print(printable(text), end="", flush=True)

    def end_line(self) -> None:
        """End a line of text that was streamed to standard output."""
        self.end_progress()
        print(flush=True)

    def note(self, text: str) -> None:
        self.end_progress()
        print(printable(text), file=sys.stderr)

    def announce(self, text: str) -> None:
        """Print a note on the work that is about to start. Progress that only repeats it is then left out."""
        self.note(text)
        self._announcement = text

    def failure(self, error: UserError, **subject: Any) -> None:
        """Print an error. With --json it is also a result, whose other fields name what failed, such as `model`."""
        self.failed = True
        self.note(f"vlmdemo: {error}")
        if self.as_json:
            self.result(subject | {"error": str(error)}, "")

    def progress(self, progress: Progress, bar: bool = False) -> None:
        """Redraw one line of progress on a terminal. In a log, print a line only for each new stage."""
        if progress.message == self._announcement:
            return
        if sys.stderr.isatty():
            line = printable(_format_progress(progress, bar))[: shutil.get_terminal_size().columns - 1]
            print(_ERASE_LINE + line, end="", file=sys.stderr, flush=True)
        elif progress.stage != self._stage:
            print(printable(progress.message), file=sys.stderr)
        self._stage = progress.stage

    def end_progress(self) -> None:
        """Erase the line of progress from a terminal."""
        if self._stage and sys.stderr.isatty():
            print(_ERASE_LINE, end="", file=sys.stderr, flush=True)
        self._stage = ""


def _format_progress(progress: Progress, bar: bool) -> str:
    if bar:
        filled = "#" * round(_BAR_WIDTH * (progress.fraction or 0))
        return f"[{filled:<{_BAR_WIDTH}}] {progress.message}"
    if progress.fraction is None:
        return progress.message
    return f"{progress.message} ({progress.fraction:.0%})"
