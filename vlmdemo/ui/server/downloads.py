"""The response that sends a file which is produced on request. It needs no Gradio, so `vlmdemo open` uses it too."""

import tempfile
from collections.abc import Callable
from functools import partial
from typing import IO

from starlette.background import BackgroundTask
from starlette.responses import Response, StreamingResponse

_CHUNK_BYTES = 2**20


def respond_with_download(file_name: str, media_type: str, write: Callable[[IO[bytes]], object]) -> Response:
    """Respond with what `write` puts into a file."""
    file = tempfile.TemporaryFile()  # noqa: SIM115 (The response closes it once it has been sent.)
    try:
        write(file)
    except BaseException:
        file.close()
        raise
    file.seek(0)
    if media_type == "text/html":
        # HTML is shown in a frame, where the sandbox denies it any access to the page around it.
        headers = {"Content-Security-Policy": "sandbox allow-scripts allow-downloads"}
    else:
        headers = {"Content-Disposition": f'attachment; filename="{file_name}"'}
    headers["Cache-Control"] = "no-store"
    chunks = iter(partial(file.read, _CHUNK_BYTES), b"")
    return StreamingResponse(chunks, headers=headers, media_type=media_type, background=BackgroundTask(file.close))
