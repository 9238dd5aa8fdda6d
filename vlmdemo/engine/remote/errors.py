"""The failures of a server after which the backend may ask again. This module does not import OpenAI's client."""

from vlmdemo.core.errors import ServerFailure, UserError


class BadRequest(UserError):
    """The server answered HTTP 400, for another reason than the schema or its content filter."""


class BrokeOff(ServerFailure):
    """The server began an answer and did not finish it, as when it is stopped or crashes."""
