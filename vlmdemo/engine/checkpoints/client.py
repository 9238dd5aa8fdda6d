"""The one place that makes a client for a model's server.

Left alone, OpenAI's client sends any server the headers that the environment holds for OpenAI: its key, organization
and project, and OPENAI_CUSTOM_HEADERS. Importing it takes a second, so import this module only when it is needed.
"""

from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import Any

import openai

from vlmdemo import __version__

_CONNECT_TIMEOUT_S = 10


class _FixedHeaders:
    """A mixin that replaces all of a client's default headers, so that no environment variable can add one.

    That also covers any variable that a later release of the client may read.
    """

    api_key: str

    @property
    def default_headers(self) -> dict[str, Any]:
        return {
            "Accept": "application/json",
            "Content-Type": "application/json",
            "User-Agent": f"vlmdemo/{__version__}",
            "Authorization": f"Bearer {self.api_key}",
        }


class _Client(_FixedHeaders, openai.OpenAI):
    pass


class _AsyncClient(_FixedHeaders, openai.AsyncOpenAI):
    pass


def make_client(url: str, key: str, timeout_s: float) -> openai.OpenAI:
    """Return a client that sends the server this key, which may be empty, and nothing from the environment."""
    return _Client(**_make_client_arguments(url, key), timeout=timeout_s)


def make_async_client(url: str, key: str) -> openai.AsyncOpenAI:
    """Return a client like `make_client`'s for an event loop. Only connecting has a timeout, so the caller sets one."""
    # All visitors share this client, so it keeps no cookie from one's request for another's.
    http_client = openai.DefaultAsyncHttpxClient(cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])))
    timeout = openai.Timeout(None, connect=_CONNECT_TIMEOUT_S)
    return _AsyncClient(**_make_client_arguments(url, key), timeout=timeout, http_client=http_client)


def _make_client_arguments(url: str, key: str) -> dict[str, Any]:
    # There is always a key, or the client would take the one in OPENAI_API_KEY.
    return {"base_url": url, "api_key": key or "none", "max_retries": 0}
