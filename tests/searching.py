"""A clip of ten seconds, and a stand-in server that sees a cat in it from 4 s to 7 s, and nothing else."""

import base64
import io
import json

from PIL import Image

from tests.support import frame_number, write_clip

CAT_SPAN = [4, 7]


def stage_search(server, path):
    server.write_reply = _reply_to_frame
    return write_clip(path, 100)


def _reply_to_frame(body):
    (part,) = [part for part in body["messages"][-1]["content"] if part["type"] == "image_url"]
    frame = Image.open(io.BytesIO(base64.b64decode(part["image_url"]["url"].partition(",")[2])))
    return "Yes." if "a cat" in json.dumps(body) and 40 <= frame_number(frame) < 70 else "No."
