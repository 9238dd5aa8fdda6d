"""Protection against cross-site requests and DNS rebinding, by checking where each request comes from.

Listening on loopback does not keep other sites out. Any web page can make the user's browser send a request there.
A page whose host name has been rebound to 127.0.0.1 can also read the reply, and can set any header except Host.
"""

import re
from collections.abc import Mapping

from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from vlmdemo.core.settings import Settings
from vlmdemo.core.settings.values import is_loopback

# A Host header is a name or a bracketed IPv6 address, and an optional port.
_HOST_PATTERN = re.compile(r"(?P<name>\[[0-9a-f:.]+\]|[^:]+)(:[0-9]+)?")
_PROXY_HEADER_PREFIXES = ("forwarded", "via", "x-forwarded-", "x-real-ip", "cf-connecting-ip", "true-client-ip")
_FRAME_DESTINATIONS = ("iframe", "frame", "embed", "object")  # Values of the Sec-Fetch-Dest header.
_FOREIGN_HOST_MESSAGE = (
    "This server answers only at localhost, 127.0.0.1 or [::1]. To serve it under another name, behind a proxy, "
    "start it with a login (VLMDEMO_LOGIN=name:password), or with --public to let anyone in."
)
_FOREIGN_PAGE_MESSAGE = "Another site's web page may not use this server. Open it in a tab of its own."


def is_proxied(headers: Mapping[str, str]) -> bool:
    """Return whether a proxy says that it passed the request on. Anyone can say so, so it must never grant a right."""
    return any(name.lower().startswith(_PROXY_HEADER_PREFIXES) for name in headers)


class NoOtherSites:
    """Middleware that refuses requests for an unexpected host name, and requests sent by another site's page."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._settings = settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._find_reason_to_refuse(scope) if scope["type"] == "http" else None
        if refusal:
            await PlainTextResponse(refusal, status_code=403)(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _find_reason_to_refuse(self, scope: Scope) -> str | None:
        """Return the message with which to refuse a request, or None to let it through."""
        settings = self._settings
        headers = Headers(scope=scope)
        host_name = _parse_host_name(headers.get("host", ""))
        if settings.is_private and not is_loopback(host_name):
            return _FOREIGN_HOST_MESSAGE
        if scope["path"].startswith("/v1/"):
            return None  # Those routes refuse every web page themselves, with an error in OpenAI's format.
        # Unlike `is_loopback(settings.host)`, `on_loopback` is false with a `--share` link or a proxy's `--root-path`.
        is_reachable_from_outside = not settings.on_loopback
        is_open_to_all = settings.public and is_reachable_from_outside and not settings.login
        if is_open_to_all:
            return None  # Another site's page gains nothing here that its author could not ask for directly.
        if not _is_cross_site(headers, listens_on_loopback=is_loopback(settings.host)):
            return None
        # Another site may still load the page itself: a link to it is harmless, and a Hugging Face Space is always
        # shown in another site's frame. A private server is no Space, so it may not be framed.
        is_plain_get = scope["method"] in ("GET", "HEAD") and "origin" not in headers
        is_forbidden_frame = settings.is_private and headers.get("sec-fetch-dest") in _FRAME_DESTINATIONS
        is_api_call = "/gradio_api/" in scope["path"]
        if not is_plain_get or is_forbidden_frame or is_api_call:
            return _FOREIGN_PAGE_MESSAGE
        return None


def _parse_host_name(host: str) -> str:
    """Return a Host header's name without its port, or an empty string if the header is malformed."""
    match = _HOST_PATTERN.fullmatch(host.lower())
    return match["name"] if match else ""


def _is_cross_site(headers: Headers, listens_on_loopback: bool) -> bool:
    """Return whether the browser says that a page from another origin sent the request. Another port counts too."""
    fetch_site = headers.get("sec-fetch-site")
    if fetch_site:
        return fetch_site not in ("same-origin", "none")
    # Old browsers send only Origin. Off loopback it is not compared, since an unknown proxy may have rewritten Host.
    if "origin" not in headers or not listens_on_loopback:
        return False
    _scheme, _, origin_host = headers["origin"].lower().partition("://")
    our_hosts = set()
    for header_name in ("host", "x-forwarded-host"):
        first_host = headers.get(header_name, "").partition(",")[0]  # A chain of proxies lists several.
        if first_host:
            our_hosts.add(first_host.lower())
    # A proxy may drop the port from the host, so the origin also matches without its port.
    return origin_host not in our_hosts and _parse_host_name(origin_host) not in our_hosts
