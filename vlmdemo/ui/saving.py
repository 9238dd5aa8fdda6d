"""The link that saves a conversation."""

import weakref
from collections.abc import Callable

from vlmdemo.compare import saved
from vlmdemo.ui.pictures import download
from vlmdemo.ui.session import Session


def save_link(kind: saved.Kind, session: Session, gather: Callable[[Session], saved.Saved]) -> str:
    """It gives the conversation as it stands when it is followed, and does not keep the session alive."""
    visitor = weakref.proxy(session)
    return download(kind + saved.SUFFIX, "application/zip", lambda file: saved.write(gather(visitor), file), session.id)
