"""The proxy variables of the environment, which every HTTP client in the process reads.

That includes Gradio, which calls its own server as it starts.
"""

import os
from urllib.parse import urlsplit
from urllib.request import getproxies

from vlmdemo.core.errors import UserError, first_line
from vlmdemo.core.settings import Settings
from vlmdemo.core.settings.values import is_loopback

_SCHEMES = ("http", "https", "all")


def exempt_loopback(settings: Settings, *urls: str) -> None:
    """If a proxy is set, add this machine to NO_PROXY, under each name that the settings or these URLs use for it.

    This also writes the proxies themselves to the environment, since on Windows and macOS the system's own proxy
    settings are ignored once NO_PROXY is set.
    """
    proxies = getproxies()
    proxied_schemes = proxies.keys() & _SCHEMES
    if not proxied_schemes:
        return
    for scheme in proxied_schemes:
        # Desktops write socks:// for SOCKS 5, which httpx does not know by that name.
        _set_variable(f"{scheme}_proxy", proxies[scheme].replace("socks://", "socks5://", 1))

    server_urls = [*urls, *(entry.server.url for entry in settings.entries if entry.server)]
    server_hosts = [urlsplit(url).hostname or "" for url in server_urls]
    hosts = [*proxies.get("no", "").split(","), "localhost", "127.0.0.1", "::1", settings.host]
    hosts += [host for host in server_hosts if is_loopback(host)]
    hosts = [host.strip().strip("[]") for host in hosts]  # NO_PROXY takes an IPv6 address without its brackets.
    unique_hosts = dict.fromkeys(host for host in hosts if host)
    _set_variable("no_proxy", "*" if "*" in unique_hosts else ",".join(unique_hosts))


def check_proxies() -> None:
    """Raise a UserError for a proxy setting that httpx refuses. Gradio cannot start with one, even if it is unused."""
    variables = [f"{scheme.upper()}_PROXY" for scheme in (*_SCHEMES, "no") if scheme in getproxies()]
    if not variables:
        return
    import httpx

    try:
        httpx.Client().close()
    except (ValueError, ImportError, httpx.InvalidURL) as error:
        cause = first_line(error).partition(" URL(")[0]  # The address is cut off, since it may hold a password.
        raise UserError(
            f"The proxy settings in {', '.join(variables)} cannot be used ({cause}). "
            "Write a proxy as http://host:port or socks5://host:port, or unset it."
        ) from None


def _set_variable(name: str, value: str) -> None:
    """Set an environment variable in lower and in upper case, since clients differ in which they read."""
    os.environ[name] = value
    os.environ[name.upper()] = value
