"""Asks a server for its list of models, to add them or to find out which API it speaks."""

import math
import os
import time
from typing import Any, NamedTuple

from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Server
from vlmdemo.core.settings.kinds import URL
from vlmdemo.engine.checkpoints import outages
from vlmdemo.engine.checkpoints.registry import add_models

_TIMEOUT_S = 5
_RETRY_AFTER_S = 15  # A server that was unreachable or gave no list of models is not asked again for this long.


class ServerInfo(NamedTuple):
    api: str  # "vllm" if the server takes vLLM's extra fields, or else "openai".
    context: int | None = None  # The model's context window in tokens, if the server tells it.


class _CachedInfo(NamedTuple):
    info: ServerInfo
    expires_at: float  # On the monotonic clock.


class _Unreachable(UserError):
    """The server did not answer, or failed."""


_info_cache: dict[Server, _CachedInfo] = {}
_retry_times_by_url: dict[str, float] = {}  # When to ask again, for each address that could not be reached.


def probe_server(server: Server) -> ServerInfo:
    """Return the API and context window of a model's server. It is assumed to be vLLM until it can be reached."""
    if server.api:  # The owner has stated it.
        return ServerInfo(server.api)
    cached = _info_cache.get(server)
    if cached and time.monotonic() <= cached.expires_at:
        return cached.info
    # A server that was added in an earlier run may be switched off, and must not cost a timeout for each of its models.
    if time.monotonic() < _retry_times_by_url.get(server.url, 0):
        return ServerInfo("vllm")

    try:
        info = _fetch_info(server)
        expires_at = math.inf
    except _Unreachable:
        _retry_times_by_url[server.url] = time.monotonic() + _RETRY_AFTER_S
        return ServerInfo("vllm")
    except UserError:  # It answers, but gives no list.
        info = ServerInfo("openai")
        expires_at = time.monotonic() + _RETRY_AFTER_S
    _info_cache[server] = _CachedInfo(info, expires_at)
    return info


def is_unreachable(server: Server) -> bool:
    """Tell whether the server does not answer at all. One that gives no list of models may still chat."""
    try:
        list_models(server)
    except UserError as error:
        return isinstance(error, _Unreachable)
    return False


def add_server(address: str) -> list[str]:
    """Add and remember the models of the server at this address, and return their names."""
    url = URL.read(address, "The address")
    models = list_models(Server(url, served_as=""))
    if not models:
        raise UserError("That server lists no models. Load one there first.")
    return add_models(url, {str(model["id"]): str(_find_base(model, models)["id"]) for model in models})


def list_models(server: Server) -> list[dict[str, Any]]:
    """Return what the server says of each of its models, or raise a UserError that says why it gives no list."""
    import openai  # This takes a second.

    from vlmdemo.engine.checkpoints.client import make_client

    key = os.environ.get(server.key_env, "").strip()
    try:
        with make_client(server.url, key, _TIMEOUT_S) as client:
            reply: Any = client.get("/models", cast_to=object)
            # Looking up the id makes a malformed entry fail here, and not in a caller.
            models = [{**model, "id": model["id"]} for model in reply["data"]]
    except (openai.APIConnectionError, openai.InternalServerError):
        raise _Unreachable("That server cannot be reached. Check that it is running, and its address.") from None
    except (openai.AuthenticationError, openai.PermissionDeniedError):
        raise UserError("That server asks for a key. List it in the settings file, with key_env.") from None
    except (openai.OpenAIError, LookupError, TypeError, ValueError):
        raise UserError("That address gives no list of models. It usually ends in /v1.") from None
    outages.record_seen(server)
    return models


def fetch_ollama_context(server: Server) -> int | None:
    """Return the context length with which Ollama has loaded the model, or None if it does not say."""
    import openai

    from vlmdemo.engine.checkpoints.client import make_client

    key = os.environ.get(server.key_env, "").strip()
    root_url = server.url.rstrip("/").removesuffix("/v1")
    names = (server.served_as, f"{server.served_as}:latest")  # Ollama adds the tag to a name that has none.
    try:
        with make_client(root_url, key, _TIMEOUT_S) as client:
            reply: Any = client.get("/api/ps", cast_to=object)
        return next((int(model["context_length"]) for model in reply["models"] if model["name"] in names), None)
    except (openai.OpenAIError, LookupError, TypeError, ValueError):
        return None


def _find_base(model: dict[str, Any], models: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the entry of the model that a LoRA adapts, which vLLM names as its parent, or else the entry itself."""
    return next((other for other in models if other["id"] == model.get("parent")), model)


def _fetch_info(server: Server) -> ServerInfo:
    models = list_models(server)
    is_vllm = any(model.get("owned_by") == "vllm" for model in models)
    served_model = next((model for model in models if model["id"] == server.served_as), {})
    context = _find_base(served_model, models).get("max_model_len")
    return ServerInfo(api="vllm" if is_vllm else "openai", context=context if isinstance(context, int) else None)
