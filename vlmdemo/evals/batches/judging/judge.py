"""Finds the model that is to judge, and tells whether it is also a contestant."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from vlmdemo.chat.column import Column
from vlmdemo.core.errors import UserError
from vlmdemo.core.options import Options
from vlmdemo.engine.checkpoints import Checkpoint, resolve, short_name
from vlmdemo.engine.checkpoints.registry import find_entry
from vlmdemo.evals.batches.judging.prompt import REPLY_SCHEMA
from vlmdemo.families.request import Request, Turn
from vlmdemo.media import Media

_KEY_LENGTH = 24
# A part of a model's name that tells only how its weights are stored, such as the "-AWQ" or "-q4_K_M" at its end.
_PRECISION_TAG = re.compile(
    r"[-_.:](?:awq|gptq|gguf|mlx|bnb|unsloth|quantized|dynamic|latest|\d+-?bit|(?:int|fp|bf|nf|nvfp|f)\d+|w\d+a\d+"
    r"|i?q\d(?:_[a-z\d]+)*)(?![a-z\d])"
)


@dataclass(frozen=True)
class Judge:
    """A model with its own settings, which are written as a column's."""

    column: Column
    checkpoint: Checkpoint
    weights: str | None = None  # Their revision, or what the server says that it serves.

    @classmethod
    def from_spec(cls, spec: str) -> "Judge":
        """Return the judge that the user named, or raise a UserError."""
        column = Column.parse(spec)
        if column.prompt or column.closer:
            raise UserError("It can have neither a prompt of its own nor a closer look. Give it criteria.")
        checkpoint = resolve(column.model)
        return cls(column, checkpoint, checkpoint.revision)

    def make_request(self, prompt: str, media: Sequence[Media], visitor: str) -> Request:
        return self.column.make_request([Turn.from_user(prompt, media)], Options(fields=REPLY_SCHEMA), visitor)

    def compute_key(self, shown: Sequence[object], prompt: str) -> str:
        """Return the key of a call. `shown` identifies its pictures, and the prompt has the criteria and answers."""
        server = self.column.server
        address = [server.url, server.served_as] if server else None
        encoded = json.dumps([self.column.spec, self.checkpoint.source, address, self.weights, shown, prompt]).encode()
        return hashlib.sha256(encoded).hexdigest()[:_KEY_LENGTH]

    def is_model_of(self, column: Column) -> bool:
        """Tell whether the column has the judge's model, in any precision and wherever it runs."""
        own_server, server = self.column.server, column.server
        if own_server and server and (own_server.url, own_server.served_as) == (server.url, server.served_as):
            return True
        return _name_base_model(self.column.model) == _name_base_model(column.model)


def _name_base_model(model: str) -> str:
    entry = find_entry(model)
    name = short_name(entry.id if entry else model).lower()
    return re.sub(r"[\W_]", "", _PRECISION_TAG.sub("", name))
