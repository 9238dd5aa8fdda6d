"""Asks a model server which weights it serves, so that a batch notices when another model is behind the same name."""

import hashlib
import json
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple

from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Server
from vlmdemo.engine.checkpoints.servers import list_models


class ServedModel(NamedTuple):
    """What a server reports of the model that answers under a name."""

    identity: str  # A name for the weights, which result lines store as `served_model`.
    # Whether the server lists the name that we ask for. Some answer with their one model whatever the name.
    is_listed: bool


def fetch_served_model(server: Server) -> ServedModel | None:
    """Return what the server reports of its model, or None if it is down or lists nothing."""
    try:
        entries = list_models(server)
    except UserError:
        return None
    if not entries:
        return None
    for name in (server.served_as, f"{server.served_as}:latest"):  # Ollama adds the tag to a name that has none.
        for entry in entries:
            if entry["id"] == name:
                return ServedModel(_name_weights(entry), is_listed=True)
    if len(entries) == 1:
        return ServedModel(_name_weights(entries[0]), is_listed=False)
    # Any listed model could be the one that answers. The identity is fixed, so that adding a model to the server does
    # not count as a change of weights.
    return ServedModel("unlisted", is_listed=False)


def _name_weights(entry: dict[str, Any]) -> str:
    """Return a name for the weights behind an entry of `/v1/models`.

    vLLM gives their source as `root`, and llama.cpp their size and shape as `meta`. The entry's `created` is left out,
    since vLLM gives the time of the request there.
    """
    source = str(entry.get("root") or entry["id"])
    is_path = PurePosixPath(source).is_absolute() or PureWindowsPath(source).is_absolute()
    if not is_path and not entry.get("meta"):
        return source
    digest = hashlib.sha256(json.dumps([source, entry.get("meta")], sort_keys=True).encode()).hexdigest()[:8]
    # Results get passed around, so they do not spell out the server's folders. A Windows path splits at either slash.
    name = PureWindowsPath(source).name if is_path else source
    return f"{name} ({digest})"
