"""Convert an item's `State` to and from the JSON that the history stores, including the JSON of version 1.

The versions here are those of the database. The format of a conversation, in `stored/schema.py`, has its own.
"""

import json
import secrets
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

from vlmdemo.chat.history.draft import Attachment, Draft, PageRegion
from vlmdemo.chat.history.item import Item, ItemKind, Round, State

# Version 1 kept everything in one flat dictionary. Any key that is not listed here was a control's name.
_VERSION_1_ROUND_KEYS = ("blind", "secret", "result", "diff")
_VERSION_1_OTHER_KEYS = ("draft", "pages", "parts", "example_budget", "run")


class FileReference(NamedTuple):
    """A reference to a file in the `FileStore`. Its JSON is a list of the two values."""

    digest: str
    name: str


class StoredState(TypedDict):
    """The JSON in the `state` column of the database."""

    stamp: str
    searchable: str
    state: dict[str, Any]
    attached: dict[str, FileReference]  # The drafts' attachments, by their keys.


def dump_state(item: Item, state: State, digests: Mapping[Path, str]) -> StoredState:
    """Return the JSON of `state`, a snapshot of the item's state. Each call makes a new stamp.

    `digests` has the digest of each attached file that still exists.
    """
    paths_by_key = {}
    for draft in state.drafts.values():
        for attachment in draft.attachments:
            if attachment.path:
                paths_by_key[attachment.key] = attachment.path
    attached = {key: FileReference(digests[path], path.name) for key, path in paths_by_key.items() if path in digests}
    return StoredState(
        stamp=secrets.token_hex(8), searchable=item.state_search_text, state=state.model_dump(), attached=attached
    )


def load_state(
    kind: ItemKind, state_json: str, files: list[FileReference], restore_file: Callable[[str, str], Path]
) -> tuple[State, list[Path]]:
    """Return an item's state and, for a batch, the paths of its input files.

    `restore_file` takes a stored file's digest and name, and returns a path at which that file can be read.
    """
    stored = json.loads(state_json)
    paths = [restore_file(digest, name) for digest, name in files]
    is_version_1 = "stamp" not in stored
    if is_version_1:
        # In version 1, `files` held a batch's inputs, but the draft's attachments for the other kinds.
        if kind == "batch":
            return _upgrade_version_1(stored, attached_paths=[]), paths
        return _upgrade_version_1(stored, attached_paths=paths), []
    state = State.model_validate(stored["state"])
    for draft in state.drafts.values():
        for attachment in draft.attachments:
            if attachment.key in stored["attached"]:
                attachment.path = restore_file(*stored["attached"][attachment.key])
    return state, paths


def _upgrade_version_1(stored: dict[str, Any], attached_paths: list[Path]) -> State:
    """Split version 1's flat dictionary into the controls, the draft and the state of each kind of tab."""
    draft = Draft(id="version-1", version=1, text=stored.get("draft") or "")
    for path in attached_paths:
        regions = [
            PageRegion(page=page, box=box, span=span)
            for file_name, _digest, page, box, span in stored.get("parts", ())  # Version 1's name for regions.
            if file_name == path.name
        ]
        pages = stored.get("pages") or ""
        draft.attachments.append(Attachment(key=str(path), name=path.name, pages=pages, regions=regions, path=path))
    reserved_keys = (*_VERSION_1_ROUND_KEYS, *_VERSION_1_OTHER_KEYS)
    controls = {key: value for key, value in stored.items() if key not in reserved_keys}
    round_fields = {key: stored[key] for key in _VERSION_1_ROUND_KEYS if key in stored}
    return State(
        revision="version-1",
        controls=controls,
        drafts={} if draft.is_empty else {draft.id: draft},
        round=Round(**round_fields),
        example_budget=stored.get("example_budget"),
        run=stored.get("run"),
    )
