"""A tab's address: the JSON in a hidden field that says which item the tab shows, and to whom.

The server writes it in `ItemTab.draw_address`. The browser keeps it and sends it with every event, so the server can
handle an event even after a restart. It is not a URL.
"""

import json
from typing import Any

from pydantic import BaseModel, Field

from vlmdemo.chat.column import Column
from vlmdemo.chat.history.draft import Draft, DraftId
from vlmdemo.core.errors import UserError


class DraftCopy(Draft):
    """A draft as the browser sends it."""

    # The other drafts whose content this one has taken over: the version of each, by its id.
    absorbed: dict[DraftId, int] = Field(default_factory=dict, max_length=1000)


class TabAddress(BaseModel):
    """The fields of an address that the server reads when it comes back."""

    id: str = ""  # the item's id; empty until the page has loaded
    revision: str = ""  # the revision of the item that the tab shows
    token: str = ""  # identifies the browser: see `ui/visitor.py`
    visitor: str = ""  # the id of the visitor for whom the tab was drawn

    # These are enough to go on in a new item when the server no longer has this one.
    is_blank: bool = True  # the tab shows no message and no file
    columns: list[Column] = []
    controls: dict[str, str | float | bool | None] = {}
    blind: bool = False  # the Compare tab's Blind switch

    # The browser adds these as an event leaves: see `Place.stamp` in place.js.
    draft: DraftCopy | None = None
    model: str = ""  # the model that the Chat tab's selector names

    @classmethod
    def parse(cls, content: Any) -> "TabAddress":
        """Read an address from JSON text, or from JSON that is decoded already. Without content, it is empty."""
        try:
            if content is None or isinstance(content, str):
                content = json.loads(content or "{}")
            return cls.model_validate(content)
        except ValueError:
            raise UserError("This page is out of date. Reload it.") from None
