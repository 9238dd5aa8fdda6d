"""The file that `ask --html` and the keyword `html` write."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from vlmdemo.api.web_page.page import ModelThread, list_threads, render_web_page
from vlmdemo.chat.conversation import Conversation
from vlmdemo.core.errors import UserError
from vlmdemo.evals.batches.reporting.document import Foreword


class WebPageFile:
    """A new file for a web page. Make it before the model runs, since that is when the place is checked."""

    def __init__(self, path: str | os.PathLike[str], title: str = "", note: str = "") -> None:
        """Raise a UserError unless a file can be created at this path. No file is left there."""
        self.path = Path(path).expanduser().absolute()
        self._foreword = Foreword.from_typed(title, note)
        self._written: bytes | None = None
        self.check()

    def check(self) -> None:
        """Raise a UserError unless `write` will be able to create the file, or to replace its own."""
        with self._explain_failure():
            if not self._is_own():
                self.path.parent.mkdir(parents=True, exist_ok=True)
                self.path.open("xb").close()
                self.path.unlink()

    def change_foreword(self, title: str, note: str) -> None:
        """Replace the title and the note. An empty one stays as it was."""
        self._foreword = Foreword.from_typed(title or self._foreword.title, note or self._foreword.note)

    def write_conversation(self, conversation: Conversation) -> None:
        self.write(list_threads(conversation))

    def write(self, threads: Sequence[ModelThread]) -> None:
        """Write the file. The only file that this replaces is the one that it wrote before, if that is unchanged."""
        content = render_web_page(threads, self._foreword)
        with self._explain_failure(), self.path.open("wb" if self._is_own() else "xb") as file:
            file.write(content)
        self._written = content

    def _is_own(self) -> bool:
        return self._written is not None and self.path.is_file() and self.path.read_bytes() == self._written

    @contextmanager
    def _explain_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if os.path.lexists(self.path) and isinstance(error, FileExistsError | PermissionError):
                raise UserError(f"{self.path} exists already. Give the web page a new name, or delete it.") from None
            raise UserError(f"{self.path} cannot be written ({error.strerror}). Name another place.") from error
