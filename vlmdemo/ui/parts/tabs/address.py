"""What a tab's hidden address field holds. The browser keeps it, and sends it with every event."""

import json
from typing import Any

from pydantic import BaseModel, Field

from vlmdemo.chat.column import Column
from vlmdemo.chat.history.draft import Draft, DraftId
from vlmdemo.core.errors import UserError


class DraftCopy(Draft):
    """A draft as the browser sends it."""

    # The drafts that it took over: their versions, by id.
    absorbed: dict[DraftId, int] = Field(default_factory=dict, max_length=1000)


class TabAddress(BaseModel):
    id: str = ""
    revision: str = ""
    token: str = ""  # the browser's own secret
    visitor: str = ""

    # Enough to go on in a new item when the server no longer has this one.
    is_blank: bool = True  # it shows no message and no file
    columns: list[Column] = []
    controls: dict[str, str | float | bool | None] = {}
    blind: bool = False

    # The browser adds these as an event leaves.
    draft: DraftCopy | None = None
    model: str = ""  # the one that the selector names

    @classmethod
    def parse(cls, content: Any) -> "TabAddress":
        try:
            return cls.model_validate(json.loads(content or "{}") if isinstance(content, str | None) else content)
        except ValueError:
            raise UserError("This page is out of date. Reload it.") from None
