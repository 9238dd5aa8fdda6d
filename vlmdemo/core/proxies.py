"""The proxy settings that every HTTP client in the process reads, Gradio's own calls to itself included."""

import os
from urllib.parse import urlsplit
from urllib.request import getproxies

from vlmdemo.core.errors import UserError, first_line
from vlmdemo.core.settings import Settings
from vlmdemo.core.settings.values import is_loopback

_SCHEMES = ("http", "https", "all")


def exempt_loopback(settings: Settings, *urls: str) -> None:
    proxies = getproxies()
    if not proxies.keys() & _SCHEMES:
        return
    # Written out, since the system's own settings (on Windows and macOS) are ignored once NO_PROXY is set.
    for scheme in proxies.keys() & _SCHEMES:
        # Desktops write socks:// for SOCKS 5, which httpx does not know by that name.
        _set(f"{scheme}_proxy", proxies[scheme].replace("socks://", "socks5://", 1))
    urls += tuple(entry.server.url for entry in settings.entries if entry.server)
    servers = (urlsplit(url).hostname or "" for url in urls)
    own = ["localhost", "127.0.0.1", "::1", settings.host, *filter(is_loopback, servers)]
    hosts = [each.strip().strip("[]") for each in (*proxies.get("no", "").split(","), *own)]
    _set("no_proxy", "*" if "*" in hosts else ",".join(dict.fromkeys(filter(None, hosts))))


def check_proxies() -> None:
    """Gradio cannot start with a proxy setting that its client refuses, even if it would not use it."""
    if not (names := [f"{scheme.upper()}_PROXY" for scheme in (*_SCHEMES, "no") if scheme in getproxies()]):
        return
    import httpx

    try:
        httpx.Client().close()
    except (ValueError, ImportError, httpx.InvalidURL) as error:
        cause = first_line(error).partition(" URL(")[0]  # the address may hold a password
        raise UserError(
            f"The proxy settings in {', '.join(names)} cannot be used ({cause}). "
            "Write a proxy as http://host:port or socks5://host:port, or unset it."
        ) from None


def _set(name: str, value: str) -> None:
    os.environ[name] = os.environ[name.upper()] = value
