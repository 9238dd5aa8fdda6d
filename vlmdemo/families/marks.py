"""Where a model pointed, in one form for all models.

A *mark* is a point, a bounding box, a polygon, or a track (a point that moves through a clip). Each family writes
marks in a markup of its own, and its `Grounding` parses that into a `GroundedAnswer`.
"""

from dataclasses import dataclass, field
from typing import Any, Literal, Self

Point = tuple[float, float]  # x, y
Kind = Literal["point", "box", "polygon", "track"]


@dataclass(frozen=True)
class Mark:
    """One place that a model pointed to."""

    kind: Kind
    points: tuple[Point, ...]  # In the upright original's pixels. A box has its top left and its bottom right.
    label: str
    input: int  # Which of the conversation's pictures and clips it is on, counted from 0.
    times: tuple[float, ...] = ()  # In seconds: one for each point of a track, or one for any other mark on a clip.

    @property
    def bounds(self) -> tuple[float, float, float, float]:
        """The left, top, right and bottom of the box around its points."""
        xs, ys = zip(*self.points, strict=True)
        return min(xs), min(ys), max(xs), max(ys)

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        """Read a mark that `to_record` wrote."""
        times: tuple[float, ...] = ()
        if record.get("times"):
            times = tuple(record["times"])
        elif record.get("time") is not None:
            times = (record["time"],)
        points = tuple((x, y) for x, y in record["points"])
        return cls(kind=record["kind"], points=points, label=record["label"], input=record["input"], times=times)

    def to_record(self) -> dict[str, Any]:
        """Return the mark as the APIs and the results give it. A track has `times`, and any other mark a `time`."""
        record: dict[str, Any] = {
            "kind": self.kind,
            "label": self.label,
            "input": self.input,
            "points": [list(point) for point in self.points],
        }
        if self.kind == "track":
            record["times"] = list(self.times)
        else:
            record["time"] = self.times[0] if self.times else None
        return record


@dataclass(frozen=True)
class Mention:
    """Words of an answer that stand for some of its marks."""

    label: str
    marks: tuple[int, ...]  # Indices into the answer's `marks`.


@dataclass
class GroundedAnswer:
    """An answer as prose, in which each piece of markup has been replaced by a mention of its marks."""

    parts: list[str | Mention] = field(default_factory=list)
    marks: list[Mark] = field(default_factory=list)
    note: str = ""  # What became of the marks that could not be drawn as the model wrote them.
    has_coordinates: bool = False  # Whether it holds numbers that another box format would read differently.
    assumed_format: str = ""  # The box format in which those were read, if neither the maker nor the user stated it.

    def add_mention(self, label: str, marks: list[Mark]) -> None:
        """Append the marks, and words that stand for them. With no marks, the label is appended as plain text."""
        if not marks:
            self.parts.append(label)
            return
        first_index = len(self.marks)
        self.marks += marks
        indices = tuple(range(first_index, len(self.marks)))
        self.parts.append(Mention(label or marks[0].kind, indices))

    @property
    def prose(self) -> str:
        return "".join(part if isinstance(part, str) else part.label for part in self.parts)
