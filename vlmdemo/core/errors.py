"""The errors that are shown to users, as opposed to bugs."""

from vlmdemo.core.owner_advice import word_for_visitor


class UserError(Exception):
    """A problem that the user can fix. The message names the file or setting, the cause and the way out."""

    def __str__(self) -> str:
        """Return the message for whoever is being served, so that no reply or stored answer needs to reword it."""
        return word_for_visitor(super().__str__())


class FileError(UserError):
    """A file that is already in a conversation cannot be read, so the page suggests undoing its message."""


class ModelUnable(UserError):
    """The model itself cannot do what was asked, so asking again would not help."""


class ServerFailure(UserError):
    """A model's server is at fault, and not the request."""


class Busy(UserError):
    """There is no capacity now, and the same request may succeed in a moment."""


def first_line(error: BaseException) -> str:
    """Return the first line of a library's error, with no full stop, for quoting in a message."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__
