"""Says what went wrong with a request to a server, and what the user can do, without the server's key or address."""

import re
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import openai

from vlmdemo.core.errors import ModelUnable, ServerFailure, UserError, first_line
from vlmdemo.core.settings import Server
from vlmdemo.engine.checkpoints import outages
from vlmdemo.engine.remote.errors import BadRequest, BrokeOff

INVALID_REQUEST_STATUSES = (400, 422)
_TOO_LARGE_STATUS = 413
_INTERNAL_ERROR_STATUS = 500
_MAX_QUOTED_CHARS = 400


class Failure(NamedTuple):
    """An error as it passes between threads. It is only text, so that no traceback can carry the key into a log."""

    error_type: type[UserError]
    description: str  # Words that follow "The server of MODEL".


class ErrorChunk(Exception):
    """The server sent an error in place of a chunk."""

    def __init__(self, body: object) -> None:
        self.body = body


class NotAnAnswer(Exception):
    """The reply is not in OpenAI's form. The message follows "The server of MODEL"."""


class ConnectionLost(Exception):
    """The connection broke after the server had accepted the request."""


def explain_error(error: Exception, server: Server, key: str, body: dict[str, Any]) -> Failure:
    """Return the failure that an error in sending this body stands for."""
    match error:
        case NotAnAnswer():
            return Failure(ServerFailure, str(error))
        case openai.APIStatusError():
            return Failure(_choose_error_type(error), _describe_http_error(error, server, key, body))
        case TimeoutError():
            description = f"sent nothing for {server.timeout_s:g} s. Retry, or raise timeout_s in the settings."
            return Failure(ServerFailure, description)
        case ErrorChunk():
            return Failure(BrokeOff, f"failed in mid-answer: {_quote_error(error, server, key)}. Retry.")
        case ConnectionLost():
            return Failure(BrokeOff, "broke off in mid-answer. Retry.")
        case openai.APIConnectionError() if outages.was_seen(server):
            description = "cannot be reached any more. Start it again. To wait longer for a restart, raise timeout_s."
            return Failure(ServerFailure, description)
        case openai.APIConnectionError():
            return Failure(ServerFailure, "cannot be reached. Check that it is running, and its url in the settings.")
    return Failure(ServerFailure, f"could not be asked ({type(error).__name__}). Check the key.")


def _choose_error_type(error: openai.APIStatusError) -> type[UserError]:
    if not isinstance(error, openai.BadRequestError):
        return ServerFailure
    is_schema_or_content_refused = re.search("response_format|content_filter", str(error))
    return ModelUnable if is_schema_or_content_refused else BadRequest


def _describe_http_error(error: openai.APIStatusError, server: Server, key: str, body: dict[str, Any]) -> str:
    """Return what an HTTP error means and what the user can do, in words that follow "The server of MODEL"."""
    quote = _quote_error(error, server, key)
    match error:
        case openai.RateLimitError() if error.code == "insufficient_quota":
            return f"says that the account is out of credit (HTTP 429): {quote}."
        case openai.RateLimitError():
            retry_after = error.response.headers.get("retry-after", "")
            wait = f"{retry_after} s" if retry_after.isdecimal() else "a moment"
            return f"has too many requests (HTTP 429). Retry in {wait}."
        case openai.AuthenticationError() | openai.PermissionDeniedError():
            if key:
                return f"refused the key. Check the key in {server.key_env}."
            return "asks for a key. Name the variable that holds one in key_env."
        case openai.NotFoundError():
            return f"does not know the model {server.served_as} (HTTP 404). Check url and served_as in the settings."
        case openai.InternalServerError():
            return f"failed (HTTP {error.status_code}): {quote}. {_advise_on_crash(error, body)}"

    description = f"refused the request (HTTP {error.status_code}): {quote}."
    if error.status_code == _TOO_LARGE_STATUS:
        return f"{description} Lower the budget, or send fewer pictures."
    if error.status_code in INVALID_REQUEST_STATUSES and server.api == "vllm":
        return f"""{description} With api = "openai", none of vLLM's own fields are sent."""
    return description


def _advise_on_crash(error: openai.InternalServerError, body: dict[str, Any]) -> str:
    advice = "Retry, or look for the cause in its log."
    if error.status_code == _INTERNAL_ERROR_STATUS and "mm_processor_kwargs" in body.get("extra_body", {}):
        advice += """ If its processor cannot take the budget, set api = "openai", which sends none."""
    return advice


def _quote_error(error: openai.APIStatusError | ErrorChunk, server: Server, key: str) -> str:
    """Return the first line of the server's own message, with the key and the server's host masked."""
    detail = error.body
    if isinstance(detail, dict) and detail.keys() & {"message", "detail"}:
        detail = detail.get("message") or detail.get("detail")
    if not detail:  # vLLM sends an empty message for a failed assertion.
        return "it gave no reason"
    message = str(detail)
    if key:
        message = message.replace(key, "[the key]")
    if host := urlsplit(server.url).netloc:
        message = message.replace(host, "[the server]")
    masked_error = Exception(message)
    return first_line(masked_error)[:_MAX_QUOTED_CHARS]
