"""The server's side of a draft: finding its files, keeping a copy of it, and making a question of it."""

from pathlib import Path

from vlmdemo.chat.history.draft import Attachment, Draft
from vlmdemo.chat.history.item import Item
from vlmdemo.chat.questions import replace_question_text
from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.engine.job import check_message
from vlmdemo.families.request import Turn
from vlmdemo.media import Media, cut_region, parse_pages, parse_region, show_pages
from vlmdemo.ui.parts.tabs.address import DraftCopy
from vlmdemo.ui.server.uploads import Uploads
from vlmdemo.ui.visitor import Visitor


def locate_files(copy: DraftCopy, item: Item, uploads: Uploads, username: str | None) -> Draft:
    """Return the draft with the path of each file. After a restart or a long pause, that is the history's copy."""
    stored = {each.key: each.path for draft in item.state.drafts.values() for each in draft.attachments if each.path}
    attachments = []
    for attachment in copy.attachments:
        path: Path | None = uploads.find_allowed(attachment.key, attachment.name, username) or stored.get(
            attachment.key
        )
        attachments.append(attachment.model_copy(update={"path": path if path and path.exists() else None}))
    return Draft(id=copy.id, version=copy.version, text=copy.text, attachments=attachments)


def record_draft(item: Item, draft: Draft, absorbed: dict[str, int]) -> None:
    """Keep a copy of a draft, and empty those that it took over. A later version of any of them stays as it is."""
    emptied = [Draft(id=id, version=version, was_sent=draft.was_sent) for id, version in absorbed.items()]
    for copy in (*emptied, draft):
        known = item.state.drafts.get(copy.id)
        if known is None or _rank(known) < _rank(copy):
            item.keep_draft(copy)


def _rank(draft: Draft) -> tuple[int, bool, bool]:
    """Order the copies of a draft. Within one version, it is written, then perhaps taken over, and then sent."""
    return draft.version, draft.is_empty, draft.was_sent


def open_attachment(attachment: Attachment, visitor: Visitor, settings: Settings) -> list[Media]:
    """Return what would be sent of a file: its regions if it has any, or else the pages that were chosen."""
    if attachment.path is None:
        raise UserError(f"{attachment.name} is no longer on the server. Attach it again.")
    if not attachment.regions:
        return visitor.open_file(attachment.path, settings, parse_pages(attachment.pages))
    regions = {region.page: parse_region(region.box, region.span) for region in attachment.regions}
    pages = parse_pages(show_pages(page for page in regions if page))
    opened = visitor.open_file(attachment.path, settings, pages)
    return [cut_region(media, regions[media.page]) for media in opened if media.page in regions]


def build_question(draft: Draft, task: str, visitor: Visitor, settings: Settings) -> Turn:
    """Return the question that a draft asks, with its files opened."""
    count = len(draft.attachments)
    check_message(draft.text, count, settings)
    media: list[Media] = []
    for number, attachment in enumerate(draft.attachments, 1):
        try:
            media += open_attachment(attachment, visitor, settings)
        except UserError as error:
            raise UserError(f"{error} To send without it, remove attachment {number} of {count}.") from error
    return replace_question_text(Turn.from_user("", tuple(media), task or None), draft.text, settings)
