"""The one place that makes a client for a model's server.

Left alone, OpenAI's client sends any server the headers that the environment holds for OpenAI: its key, organization
and project, and OPENAI_CUSTOM_HEADERS. Importing it takes a second, so import this module only when it is needed.
"""

from typing import Any

import openai

from vlmdemo import __version__


class _OwnHeaders:
    api_key: str

    @property
    def default_headers(self) -> dict[str, Any]:
        """Return these in place of the client's own, so that no variable of a later release can add one either."""
        return {
            "Accept": "application/json",
            "Content-Type": "application/json",
            "User-Agent": f"vlmdemo/{__version__}",
            "Authorization": f"Bearer {self.api_key}",
        }


class _Client(_OwnHeaders, openai.OpenAI):
    pass


class _AsyncClient(_OwnHeaders, openai.AsyncOpenAI):
    pass


def make_client(url: str, key: str, timeout_s: float) -> openai.OpenAI:
    """Return a client that sends the server this key, which may be empty, and nothing from the environment."""
    return _Client(**_arguments(url, key), timeout=timeout_s)


def make_async_client(url: str, key: str) -> openai.AsyncOpenAI:
    """Return a client like `make_client`'s for an event loop. The caller keeps the time."""
    return _AsyncClient(**_arguments(url, key), timeout=None)


def _arguments(url: str, key: str) -> dict[str, Any]:
    # Always with a key, or the client would take the one in OPENAI_API_KEY.
    return {"base_url": url, "api_key": key or "none", "max_retries": 0}
