"""`vlmdemo serve`."""

import errno
import os
import signal
import socket
import sys
from argparse import Namespace
from importlib import import_module

from vlmdemo.errors import UserError
from vlmdemo.proxies import check_proxies
from vlmdemo.settings import Settings

_NO_LOGIN = (
    "Warning: anyone who has the public link can use this machine's models, with no login. "
    "To ask for one, set VLMDEMO_LOGIN=name:password."
)


def run(arguments: Namespace, settings: Settings) -> int:
    # Both before the imports and any loading, which take from seconds to minutes.
    _check_port(settings)
    check_proxies()
    if settings.zero_gpu:
        # Hugging Face's advice against spikes of memory there. It is read once, when torch starts.
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
        import_module("spaces")  # before anything can touch CUDA
    from vlmdemo.ui.app import launch
    from vlmdemo.ui.batch.job import stop_all

    page = launch(settings)
    behind = f", for a proxy that serves it at {settings.root_path}/" if settings.root_path else ""
    print(f"* Running on local URL: {page.local_url}{behind}", flush=True)  # a notebook reads a pipe
    if settings.share and page.share_url is None:
        print("There is no public link, so the page is served on this machine alone.", file=sys.stderr)
    elif settings.share and not settings.login:
        print(_NO_LOGIN, file=sys.stderr)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the uploads are removed
    page.block_thread()
    stop_all()
    return 0


def _check_port(settings: Settings) -> None:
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
