"""The `vlmdemo serve` command, which makes the settings safe for whoever can reach the page, and then serves it.

- `on_loopback`: only this machine can reach the page. --share and --root-path (a proxy) each make this false.
- `shares_keys`: there is a login or --public, so visitors from elsewhere may spend the owner's API keys.
- `is_private`: the page is on loopback, and has neither a login nor --public. Its only visitor is the owner.
"""

import errno
import os
import secrets
import signal
import socket
import sys
from argparse import Namespace
from dataclasses import replace
from importlib import import_module
from pathlib import Path

from vlmdemo.core.errors import UserError
from vlmdemo.core.proxies import check_proxies
from vlmdemo.core.settings import Settings
from vlmdemo.engine.checkpoints import use_entries
from vlmdemo.engine.checkpoints.registry import uses_api_key
from vlmdemo.engine.checkpoints.resolver import parse_model_id

_GUEST = "guest"
_NO_LOGIN_WARNING = (
    "Warning: anyone who has the public link can use this machine's models, with no login. "
    "To ask for one, set VLMDEMO_LOGIN=name:password."
)


def run(arguments: Namespace, settings: Settings) -> int:
    """Serve the page until the process is interrupted or terminated."""
    # These checks come before the imports and any loading, which take from seconds to minutes.
    _check_port(settings)
    check_proxies()
    if settings.share and not settings.login:
        settings = _protect_link(settings)  # This may add a login, so it comes before the test of `shares_keys`.
    may_visitors_spend_keys = settings.on_loopback or settings.shares_keys
    if not may_visitors_spend_keys:
        settings = _withhold_keys(settings)
    if not settings.is_private:
        settings = _hide_settings_folder(settings)
    use_entries(settings.entries, settings.servers_file)  # Again, since the entries may have changed above.
    if settings.zero_gpu:
        # Hugging Face advises this against spikes of memory on its ZeroGPU Spaces. torch reads it once, as it starts.
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
        import_module("spaces")  # It must be imported before anything can touch CUDA.
    from vlmdemo.ui.app import launch
    from vlmdemo.ui.batch.job import stop_all_batches

    page, address = launch(settings)
    proxy_remark = f", for a proxy that serves it at {settings.root_path}/" if settings.root_path else ""
    print(f"* Running on local URL: {address}{proxy_remark}", flush=True)  # A notebook reads it from a pipe.
    if settings.share and page.share_url is None:
        print("There is no public link, so the page is served on this machine alone.", file=sys.stderr)
    # SIGTERM then ends the process as Ctrl-C does, which removes the uploads.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    page.block_thread()
    stop_all_batches()
    return 0


def _protect_link(settings: Settings) -> Settings:
    """Return the settings with a new password for the public link, unless the owner wants none."""
    if settings.public:
        print(_NO_LOGIN_WARNING, file=sys.stderr)
        return settings
    password = secrets.token_urlsafe(12)
    print(f"* Log in as {_GUEST}, with the password: {password}", flush=True)
    # No history is stored, so that the visitors of a later link cannot find the chats of these visitors.
    return replace(settings, login=((_GUEST, password),), login_is_shared=True, history=False)


def _withhold_keys(settings: Settings) -> Settings:
    """Return the settings without the models that use an API key, and say which those are."""
    # A name from --model may be the address of a hub page, so it is parsed. An entry's name, below, is used as it is.
    withheld = [name for name in settings.listed if uses_api_key(parse_model_id(name))]
    offered = tuple(name for name in settings.listed if name not in withheld)
    if withheld:
        instead = "" if offered else " No other model is listed, so this machine's default model is offered."
        print(
            f"Not offered: {', '.join(withheld)}. With no login, anyone who reaches this server could spend the API "
            f"key. Set VLMDEMO_LOGIN=name:password, or allow it with --public (the setting public).{instead}",
            file=sys.stderr,
        )
    if not offered:
        # When `models` is empty, `Settings.listed` falls back on the entries, which the owner did not choose to offer.
        return replace(settings, models=(), entries=())
    entries = tuple(entry for entry in settings.entries if not uses_api_key(entry.name))
    return replace(settings, models=offered, entries=entries)


def _hide_settings_folder(settings: Settings) -> Settings:
    """Return settings that give the settings file's name and not its path, as visitors see it in printed commands."""
    entries = tuple(replace(entry, file=Path(entry.file).name if entry.file else None) for entry in settings.entries)
    return replace(settings, entries=entries)


def _check_port(settings: Settings) -> None:
    """Raise a UserError if the page could not listen on its host and port."""
    host = settings.host.strip("[]")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, settings.port or 0), family=family).close()
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            problem = (
                f"Port {settings.port} is in use, perhaps by another vlmdemo. Stop that, or choose another --port."
            )
        elif error.errno == errno.EACCES:
            problem = f"This user may not listen on port {settings.port}. Choose a --port above 1023."
        else:
            problem = f"Cannot listen on {settings.host}, which is not an address of this machine. Check --host."
        raise UserError(problem) from None
