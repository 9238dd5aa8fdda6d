class UserError(Exception):
    """Something the user can mend. The message names the file or setting, the cause and the way out."""


class FileError(UserError):
    """A file that opened well could not be decoded later."""


class Unable(UserError):
    """The model itself cannot do what was asked, so asking again would not help."""


class ServerFailure(UserError):
    """A model's server is at fault, and not the request."""


class Busy(UserError):
    """The same request may pass in a moment."""


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote in a message."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__
