"""Where a request comes from: this machine, a proxy, or another site's page in this machine's browser.

Listening on loopback does not keep other sites out. Any page can make the browser send a request there, and one whose
host name is rebound to 127.0.0.1 can also read the reply and set any header but Host.
"""

import re
from collections.abc import Mapping

from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from vlmdemo.core.settings import Settings
from vlmdemo.core.settings.values import is_loopback

_HOST = re.compile(r"(?P<name>\[[0-9a-f:.]+\]|[^:]+)(:[0-9]+)?")
_PROXY_HEADERS = ("forwarded", "via", "x-forwarded-", "x-real-ip", "cf-connecting-ip", "true-client-ip")  # prefixes
_FOREIGN_HOST = (
    "This server answers only at localhost, 127.0.0.1 or [::1]. To serve it under another name, behind a proxy, "
    "start it with a login (VLMDEMO_LOGIN=name:password), or with --public to let anyone in."
)
_FOREIGN_PAGE = "Another site's web page may not use this server. Open it in a tab of its own."


def is_proxied(headers: Mapping[str, str]) -> bool:
    """Return whether a proxy says that it passed the request on. Anyone can say so, so it must never grant a right."""
    return any(name.lower().startswith(_PROXY_HEADERS) for name in headers)


class NoOtherSites:
    """Refuses requests under a host name that the owner does not expect, and those that other sites' pages send."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._settings = app, settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        problem = self._find_problem(scope) if scope["type"] == "http" else None
        respond = PlainTextResponse(problem, 403) if problem else self._app
        await respond(scope, receive, send)

    def _find_problem(self, scope: Scope) -> str | None:
        headers, settings = Headers(scope=scope), self._settings
        if settings.is_private and not is_loopback(_host_name(headers.get("host", ""))):
            return _FOREIGN_HOST
        if scope["path"].startswith("/v1/"):  # which refuses every web page itself, in OpenAI's form
            return None
        # Where anyone may come in, another site's page gains nothing that its author could not ask for directly.
        is_open_to_all = settings.public and not (settings.login or settings.on_loopback)
        if not is_open_to_all and _is_cross_site(headers, is_loopback(settings.host)):
            is_plain_get = scope["method"] in ("GET", "HEAD") and "origin" not in headers
            is_framed = settings.is_private and headers.get("sec-fetch-dest") in ("iframe", "frame", "embed", "object")
            # A link to the page is harmless, and a Space is shown in another site's frame.
            if not is_plain_get or is_framed or "/gradio_api/" in scope["path"]:
                return _FOREIGN_PAGE
        return None


def _host_name(host: str) -> str:
    """Return a Host header's name without its port, or nothing if it is malformed."""
    found = _HOST.fullmatch(host.lower())
    return found["name"] if found else ""


def _is_cross_site(headers: Headers, listens_on_loopback: bool) -> bool:
    """Return whether a browser says that a page from another origin, be it only another port, sent the request."""
    if site := headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    # Old browsers send only Origin. Off loopback it is not compared, since an unknown proxy may have rewritten Host.
    if "origin" not in headers or not listens_on_loopback:
        return False
    origin = headers["origin"].lower().partition("://")[2]
    own_hosts = {headers.get(name, "").partition(",")[0].lower() for name in ("host", "x-forwarded-host")} - {""}
    return own_hosts.isdisjoint((origin, _host_name(origin)))  # a proxy may drop the port
