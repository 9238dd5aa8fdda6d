"""What a server says of itself, when it is asked for its models."""

import os
import time
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from vlmdemo.checkpoints.listing import add_entry
from vlmdemo.errors import UserError
from vlmdemo.settings import ModelEntry, Server
from vlmdemo.settings.kinds import URL

_TIMEOUT_S, _RETRY_S = 5, 15


class Kind(NamedTuple):
    api: str
    context: int | None = None


class _Unreachable(UserError):
    pass


_kinds: dict[Server, tuple[Kind, float]] = {}  # each with the time until which it holds


def kind_of(server: Server) -> Kind:
    """One that cannot be reached is taken for vLLM until it can."""
    if server.api:
        return Kind(server.api)
    if server not in _kinds or time.monotonic() > _kinds[server][1]:
        try:
            cards = list_models(server)
            own = next((each for each in cards if each["id"] == server.served_as), {})
            api = "vllm" if any(each.get("owned_by") == "vllm" for each in cards) else "openai"
            length = own.get("max_model_len")
            _kinds[server] = Kind(api, length if isinstance(length, int) else None), float("inf")
        except UserError as error:
            _kinds[server] = Kind("vllm" if isinstance(error, _Unreachable) else "openai"), time.monotonic() + _RETRY_S
    return _kinds[server][0]


def add_server(address: str) -> list[str]:
    """Lists its models until this process ends. Returns their names."""
    url = URL.read(address, "The address")
    cards = list_models(Server(url, ""))
    if not cards:
        raise UserError("That server lists no models. Load one there first.")
    host, names = urlsplit(url).netloc, []
    for id in (str(each["id"]) for each in cards):
        names.append(f"{id} at {host}".replace(",", " ").replace("=", " "))
        add_entry(ModelEntry(names[-1], id, server=Server(url, id)))
    return names


def list_models(server: Server) -> list[dict[str, Any]]:
    """Return what the server says of each of its models, or raise a UserError that says why it gives no list."""
    import openai

    key = os.environ.get(server.key_env, "").strip() or "none"
    try:
        with openai.OpenAI(base_url=server.url, api_key=key, timeout=_TIMEOUT_S, max_retries=0) as client:
            return [{**each, "id": each["id"]} for each in client.get("/models", cast_to=object)["data"]]  # type: ignore[index]
    except (openai.APIConnectionError, openai.InternalServerError):
        raise _Unreachable("That server cannot be reached. Check that it is running, and its address.") from None
    except (openai.AuthenticationError, openai.PermissionDeniedError):
        raise UserError("That server asks for a key. List it in the settings file, with key_env.") from None
    except (openai.OpenAIError, LookupError, TypeError, ValueError):
        raise UserError("That address gives no list of models. It usually ends in /v1.") from None
