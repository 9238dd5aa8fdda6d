"""One event of a tab."""

import dataclasses
from typing import Any

from vlmdemo.chat.history.item import Item, ItemKind
from vlmdemo.core.errors import UserError
from vlmdemo.ui.parts.tabs.address import TabAddress
from vlmdemo.ui.server.pages import Page, TabView, get_current_page
from vlmdemo.ui.visitor import Visitor
from vlmdemo.ui.widgets import Updates


@dataclasses.dataclass
class TabEvent:
    """One event of the page."""

    visitor: Visitor
    address: TabAddress  # as the browser sent it
    item: Item
    view: TabView
    page: Page = dataclasses.field(default_factory=get_current_page)
    data: Any = None  # what the component's script sent
    sent_controls: dict[str, Any] = dataclasses.field(default_factory=dict)  # those that came with this event
    input_values: Updates = dataclasses.field(default_factory=dict)  # all of the event's inputs

    @property
    def controls(self) -> dict[str, Any]:
        """Return the settings that the tab showed when the event left it."""
        return self.view.controls | self.sent_controls

    @property
    def is_out_of_date(self) -> bool:
        """Return whether someone else has changed the item since the page was last shown it."""
        return self.item.has_changes_unseen_by(self.page.id, self.address.revision)

    @property
    def is_item_shown(self) -> bool:
        """Return whether the tab still shows this item."""
        return self.page.tabs.get(self.item.kind) is self.view


class OutOfDate(UserError):
    """The page asked for a change to something other than what it shows."""

    def __init__(self, kind: ItemKind) -> None:
        super().__init__(
            f"This {kind} has changed since this page showed it, so nothing was done. It is up to date now."
        )
