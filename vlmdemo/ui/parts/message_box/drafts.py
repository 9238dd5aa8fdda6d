"""The server's side of a draft: finding its files, keeping a copy of it, and making a question of it.

A draft is a message that is still being written. The browser owns it: see drafts.js.

Each draft has one writer. So a page that edits a draft from elsewhere, such as another page or Undo, goes on under an
id of its own. Its draft has then *absorbed* the other one.
"""

from pathlib import Path

from vlmdemo.chat.history.draft import Attachment, Draft
from vlmdemo.chat.history.item import Item
from vlmdemo.chat.questions import replace_question_text
from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.engine.job import check_message
from vlmdemo.families.request import Turn
from vlmdemo.media import Media, cut_region, format_pages, parse_pages, parse_region
from vlmdemo.ui.parts.tabs.address import DraftCopy
from vlmdemo.ui.server.uploads import Uploads
from vlmdemo.ui.visitor import Visitor


def locate_files(browser_draft: DraftCopy, item: Item, uploads: Uploads, username: str | None) -> Draft:
    """Return the browser's draft with the path of each attachment, or None as the path of one that is gone.

    After a restart or a long pause the upload is gone, and the path is that of the history's copy.
    """
    stored_paths: dict[str, Path] = {}
    for stored_draft in item.state.drafts.values():
        for attachment in stored_draft.attachments:
            if attachment.path:
                stored_paths[attachment.key] = attachment.path

    attachments = []
    for attachment in browser_draft.attachments:
        upload_path = uploads.find_allowed(attachment.key, attachment.name, username)
        path = upload_path or stored_paths.get(attachment.key)
        if path and not path.exists():
            path = None
        attachments.append(attachment.model_copy(update={"path": path}))
    return Draft(id=browser_draft.id, version=browser_draft.version, text=browser_draft.text, attachments=attachments)


def record_draft(item: Item, draft: Draft, absorbed: dict[str, int]) -> None:
    """Keep a copy of a draft in the item, and empty the drafts that it has absorbed.

    `absorbed` has the version of each of those, by its id. No stored copy is replaced by an older one.
    """
    emptied = [Draft(id=draft_id, version=version, was_sent=draft.was_sent) for draft_id, version in absorbed.items()]
    for new_copy in (*emptied, draft):
        stored_copy = item.state.drafts.get(new_copy.id)
        if stored_copy is None or _rank_by_recency(stored_copy) < _rank_by_recency(new_copy):
            item.keep_draft(new_copy)


def _rank_by_recency(draft: Draft) -> tuple[int, bool, bool]:
    """Return a key that sorts the copies of one draft from old to new.

    Within one version, a draft is written, then perhaps emptied because another absorbed it, and then sent.
    """
    return draft.version, draft.is_empty, draft.was_sent


def open_attachment(attachment: Attachment, visitor: Visitor, settings: Settings) -> list[Media]:
    """Return what would be sent of a file: its regions if it has any, or else the pages that were chosen."""
    if attachment.path is None:
        raise UserError(f"{attachment.name} is no longer on the server. Attach it again.")
    if not attachment.regions:
        return visitor.open_file(attachment.path, settings, parse_pages(attachment.pages))

    # In a file without pages, the region's page is None.
    regions_by_page = {region.page: parse_region(region.box, region.span) for region in attachment.regions}
    page_ranges = format_pages(page for page in regions_by_page if page)
    opened_media = visitor.open_file(attachment.path, settings, parse_pages(page_ranges))
    return [cut_region(media, regions_by_page[media.page]) for media in opened_media if media.page in regions_by_page]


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
    question_without_text = Turn.from_user("", tuple(media), task or None)
    return replace_question_text(question_without_text, draft.text, settings)
