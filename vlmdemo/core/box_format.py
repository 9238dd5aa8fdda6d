"""How the four numbers of a bounding box are to be read, written as an order and a scale, such as `yxyx/1000`."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from vlmdemo.core.errors import UserError

# Each order, with what it means.
ORDERS = {"xyxy": "left, top, right, bottom", "yxyx": "top, left, bottom, right", "xywh": "left, top, width, height"}
SCALES = ("1", "100", "1000", "pixels")

BOX_FORMATS = tuple(f"{order}/{scale}" for order in ORDERS for scale in SCALES)
BOX_FORMAT_RULE = "an order (xyxy, yxyx or xywh), a slash and a scale (1, 100, 1000 or pixels), such as yxyx/1000"
BOX_FORMAT_ERROR = f"The box format is {{!r}}; it must be {BOX_FORMAT_RULE}."


class BoxFormat(NamedTuple):
    order: str
    scale: str

    @classmethod
    def parse(cls, text: str) -> Self:
        """Return the format that a person typed, or raise a UserError."""
        name = text.strip().lower()
        if name not in BOX_FORMATS:
            raise UserError(BOX_FORMAT_ERROR.format(text))
        order, scale = name.split("/")
        return cls(order, scale)

    def __str__(self) -> str:
        return f"{self.order}/{self.scale}"

    def arrange(self, numbers: Sequence[float]) -> list[tuple[float, float]]:
        """Return the x and y of a point's two numbers, or those of two opposite corners of a box's four."""
        pairs = list(zip(numbers[::2], numbers[1::2], strict=True))
        if self.order == "yxyx":
            return [(x, y) for y, x in pairs]
        if self.order == "xywh" and len(pairs) == 2:
            (left, top), (width, height) = pairs
            return [(left, top), (left + width, top + height)]
        return pairs
