"""What the user is told beside a result. Code goes by a note's kind, and never by its words."""

from dataclasses import dataclass
from typing import Literal

# How a note names the budget "released". The page, which never shows that word, puts its own term in place of this one.
RELEASED_SETTING = "the released setting"

NoteKind = Literal[
    "file",  # what was done to the file as it was read
    "layout",  # how it was cut, where that is not the released way
    "stills",  # a clip goes in as pictures
    "detail",  # what the layout may lose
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
