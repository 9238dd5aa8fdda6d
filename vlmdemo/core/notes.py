"""What the user is told beside a result. To tell notes apart, test their kind and not their text."""

from dataclasses import dataclass
from typing import Literal

# How a note's text names the budget "released". The page, which calls that "full detail", replaces these words.
RELEASED_BUDGET_PHRASE = "the released setting"

NoteKind = Literal[
    "file",  # what was done to the file as it was read
    "layout",  # anything unusual in its layout, such as padding, trimming, pruning or a missed budget
    "stills",  # the model gets a clip as separate pictures
    "detail",  # what the layout may lose
    "gaps",  # its frames are too far apart for a question to be safe
    "pruning",  # pruning leaves almost nothing
    "server_layout",  # a server's token count disagrees with the layouts
    "no_layout",  # a saved answer's layouts are unknown
    "settings",  # an option or a precision is not as it was asked for
]


@dataclass(frozen=True)
class Note:
    kind: NoteKind
    text: str

    def __str__(self) -> str:
        return self.text
