"""Where a model pointed, in one form for all families."""

from dataclasses import dataclass, field
from typing import Any, Literal

Point = tuple[float, float]
Kind = Literal["point", "box", "polygon", "track"]


@dataclass(frozen=True)
class Mark:
    kind: Kind
    points: tuple[Point, ...]  # in the upright original's pixels; a box has its top left and bottom right
    label: str
    input: int  # which of the conversation's pictures and clips, from 0
    times: tuple[float, ...] = ()  # seconds: one for each point of a track, or one for any other mark on a clip

    @property
    def bounds(self) -> tuple[float, float, float, float]:
        xs, ys = zip(*self.points, strict=True)
        return min(xs), min(ys), max(xs), max(ys)

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Mark":
        times = record.get("times") or ([] if record.get("time") is None else [record["time"]])
        return cls(
            record["kind"], tuple((x, y) for x, y in record["points"]), record["label"], record["input"], tuple(times)
        )

    def to_record(self) -> dict[str, Any]:
        record = {"kind": self.kind, "label": self.label, "input": self.input, "points": list(map(list, self.points))}
        return record | (
            {"times": list(self.times)} if self.kind == "track" else {"time": next(iter(self.times), None)}
        )


@dataclass(frozen=True)
class Mention:
    """Words of an answer that stand for some of its marks."""

    label: str
    marks: tuple[int, ...]


@dataclass
class GroundedAnswer:
    """An answer as prose, with its markup turned into marks."""

    parts: list[str | Mention] = field(default_factory=list)
    marks: list[Mark] = field(default_factory=list)
    note: str = ""

    def add_mention(self, label: str, marks: list[Mark]) -> None:
        if not marks:
            self.parts.append(label)
            return
        first = len(self.marks)
        self.marks += marks
        self.parts.append(Mention(label or marks[0].kind, tuple(range(first, len(self.marks)))))

    @property
    def prose(self) -> str:
        return "".join(part if isinstance(part, str) else part.label for part in self.parts)
