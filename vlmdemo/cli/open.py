"""The `vlmdemo open` command, which serves a finished batch's report on this machine, for voting and grading."""

import errno
import socket
from argparse import Namespace

import uvicorn

from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.ui.opened.folder import check_folder
from vlmdemo.ui.opened.server import OpenedBatch

_HOST = "127.0.0.1"  # The settings' host and port are those of `serve`, which may be running too.
_DEFAULT_PORTS = range(7860, 7960)


def run(arguments: Namespace, settings: Settings) -> int:
    """Serve the batch until the process is interrupted or terminated."""
    check_folder(arguments.folder)
    batch = OpenedBatch(arguments.folder)
    with _listen(arguments.port) as listener:
        _, port = listener.getsockname()
        print(f"* Running on local URL: http://{_HOST}:{port}/?token={batch.token}", flush=True)
        print(f"* Votes and grades are saved in {arguments.folder} as you give them. Ctrl-C stops.", flush=True)
        config = uvicorn.Config(batch.app, log_level="warning", ws="none", lifespan="off")
        uvicorn.Server(config).run([listener])
    return 0


def _listen(port: int | None) -> socket.socket:
    """Return a socket that listens on this port, or else on the first free one of the default ports."""
    for candidate in [port] if port else _DEFAULT_PORTS:
        try:
            return socket.create_server((_HOST, candidate))
        except OSError as error:
            if port and error.errno != errno.EADDRINUSE:
                raise UserError(f"Cannot listen on port {port} ({error.strerror}). Choose another --port.") from None
    taken = f"Port {port} is" if port else f"Ports {_DEFAULT_PORTS[0]} to {_DEFAULT_PORTS[-1]} are"
    raise UserError(f"{taken} in use, perhaps by another vlmdemo. Stop that, or choose another --port.")
