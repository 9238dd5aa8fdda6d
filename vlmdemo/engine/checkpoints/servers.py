"""What a server says of itself, when it is asked for its models."""

import os
import time
from typing import Any, NamedTuple

from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Server
from vlmdemo.core.settings.kinds import URL
from vlmdemo.engine.checkpoints.registry import add_models

_TIMEOUT_S, _RETRY_S = 5, 15


class Kind(NamedTuple):
    api: str
    context: int | None = None


class _Unreachable(UserError):
    pass


_kinds: dict[Server, tuple[Kind, float]] = {}  # each with the time until which it holds
_retry_at: dict[str, float] = {}  # by address, for servers that could not be reached


def kind_of(server: Server) -> Kind:
    """One that cannot be reached is taken for vLLM until it can."""
    if server.api:
        return Kind(server.api)
    if server in _kinds and time.monotonic() <= _kinds[server][1]:
        return _kinds[server][0]
    # A remembered server may be switched off, and must not cost a timeout for each of its models.
    if time.monotonic() < _retry_at.get(server.url, 0):
        return Kind("vllm")
    try:
        cards = list_models(server)
        own = next((each for each in cards if each["id"] == server.served_as), {})
        api = "vllm" if any(each.get("owned_by") == "vllm" for each in cards) else "openai"
        length = own.get("max_model_len")
        _kinds[server] = Kind(api, length if isinstance(length, int) else None), float("inf")
    except _Unreachable:
        _retry_at[server.url] = time.monotonic() + _RETRY_S
        return Kind("vllm")
    except UserError:
        _kinds[server] = Kind("openai"), time.monotonic() + _RETRY_S
    return _kinds[server][0]


def add_server(address: str) -> list[str]:
    """List and remember the models of the server at this address, and return their names."""
    url = URL.read(address, "The address")
    cards = list_models(Server(url, ""))
    if not cards:
        raise UserError("That server lists no models. Load one there first.")
    return add_models(url, [str(card["id"]) for card in cards])


def list_models(server: Server) -> list[dict[str, Any]]:
    """Return what the server says of each of its models, or raise a UserError that says why it gives no list."""
    import openai

    from vlmdemo.engine.checkpoints.client import make_client

    key = os.environ.get(server.key_env, "").strip()
    try:
        with make_client(server.url, key, _TIMEOUT_S) as client:
            return [{**each, "id": each["id"]} for each in client.get("/models", cast_to=object)["data"]]  # type: ignore[index]
    except (openai.APIConnectionError, openai.InternalServerError):
        raise _Unreachable("That server cannot be reached. Check that it is running, and its address.") from None
    except (openai.AuthenticationError, openai.PermissionDeniedError):
        raise UserError("That server asks for a key. List it in the settings file, with key_env.") from None
    except (openai.OpenAIError, LookupError, TypeError, ValueError):
        raise UserError("That address gives no list of models. It usually ends in /v1.") from None
