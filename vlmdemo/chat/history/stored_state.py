"""An item's state as the history stores it, and reading that of version 1."""

import json
import secrets
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from vlmdemo.chat.history.draft import Attachment, Draft, PageRegion
from vlmdemo.chat.history.item import Item, ItemKind, Round, State

FileName = tuple[str, str]  # a digest and a name

_ROUND = ("blind", "secret", "result", "diff")
_NOT_CONTROLS = (*_ROUND, "draft", "pages", "parts", "example_budget", "run")


def dump_state(item: Item, state: State, digests: Mapping[Path, str]) -> dict[str, Any]:
    """Return the JSON of an item's state. Each call gives another `stamp`, by which servers tell writes apart."""
    paths = {each.key: each.path for draft in state.drafts.values() for each in draft.attachments if each.path}
    return {
        "stamp": secrets.token_hex(8),
        "searchable": item.searchable_state,
        "state": state.model_dump(),
        "attached": {key: (digests[path], path.name) for key, path in paths.items() if path in digests},
    }


def load_state(
    kind: ItemKind, text: str, files: list[FileName], restore: Callable[[str, str], Path]
) -> tuple[State, list[Path]]:
    """Return an item's state and a batch's inputs. `restore` gives the path of a file by its digest and name."""
    content = json.loads(text)
    paths = [restore(digest, name) for digest, name in files]
    if "stamp" not in content:
        return _upgrade_version_1(content, [] if kind == "batch" else paths), paths if kind == "batch" else []
    state = State.model_validate(content["state"])
    for draft in state.drafts.values():
        for attachment in draft.attachments:
            if attachment.key in content["attached"]:
                attachment.path = restore(*content["attached"][attachment.key])
    return state, paths


def _upgrade_version_1(content: dict[str, Any], attached: list[Path]) -> State:
    """Sort out the one dictionary that held the controls, the draft and each tab's own facts."""
    draft = Draft(id="version-1", version=1, text=content.get("draft") or "")
    for path in attached:
        parts = [part for part in content.get("parts", ()) if part[0] == path.name]
        regions = [PageRegion(page=page, box=box, span=span) for _, _, page, box, span in parts]
        pages = content.get("pages") or ""
        draft.attachments.append(Attachment(key=str(path), name=path.name, pages=pages, regions=regions, path=path))
    return State(
        revision="version-1",
        controls={name: value for name, value in content.items() if name not in _NOT_CONTROLS},
        drafts={} if draft.is_empty else {draft.id: draft},
        round=Round(**{name: content[name] for name in _ROUND if name in content}),
        example_budget=content.get("example_budget"),
        run=content.get("run"),
    )
