"""What a tab's handlers receive for each event of the page."""

from dataclasses import dataclass, field
from typing import Any

from vlmdemo.chat.history.item import Item, ItemKind
from vlmdemo.core.errors import UserError
from vlmdemo.ui.parts.tabs.address import TabAddress
from vlmdemo.ui.server.pages import Page, TabState, get_current_page
from vlmdemo.ui.visitor import Visitor
from vlmdemo.ui.widgets import InputValues


@dataclass
class TabEvent:
    """One event of a tab, such as a click on Send, with who sent it and the item that it is about."""

    visitor: Visitor
    address: TabAddress  # as the browser sent it
    item: Item  # shared by all the pages that show it
    tab_state: TabState  # the server's record of what this tab of this page shows
    page: Page = field(default_factory=get_current_page)
    data: Any = None  # what the component's script passed to `trigger`
    sent_controls: dict[str, Any] = field(default_factory=dict)  # the controls that came with this event, by name
    input_values: InputValues = field(default_factory=dict)  # all of the event's inputs

    @property
    def controls(self) -> dict[str, Any]:
        """The value of each of the tab's controls, by name.

        Those that came with this event win, since a later event may have changed `tab_state` meanwhile.
        """
        return self.tab_state.controls | self.sent_controls

    @property
    def is_out_of_date(self) -> bool:
        """Whether someone else has changed the item since this page was last shown it."""
        return self.item.has_changes_unseen_by(self.page.id, self.address.revision)

    @property
    def is_item_shown(self) -> bool:
        """Whether the tab still shows this item. The visitor may have opened another since the event was sent."""
        return self.page.tabs.get(self.item.kind) is self.tab_state


class OutOfDate(UserError):
    """The page asked to change an item, but shows an older revision of it."""

    def __init__(self, kind: ItemKind) -> None:
        super().__init__(
            f"This {kind} has changed since this page showed it, so nothing was done. It is up to date now."
        )
