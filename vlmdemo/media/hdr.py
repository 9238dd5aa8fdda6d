"""HDR's light, by ITU-R BT.2100, pressed into what an ordinary picture can hold."""

import math
from collections.abc import Sequence

_PQ = 16
_WHITE_NITS, _PEAK_NITS = 203, 1000  # of paper (ITU-R BT.2408), and of the brightest highlight that is kept apart
_KNEE, _WHITE = 0.7, 0.875  # light is unchanged up to the first, and paper becomes the second


def light(colour: Sequence[float], transfer: int) -> list[float]:
    """Linear, with paper at 1."""
    if transfer == _PQ:
        roots = (each ** (1 / 78.84375) for each in colour)
        shares = ((max(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578) for root in roots)
        return [share * 10_000 / _WHITE_NITS for share in shares]
    scene = [
        each**2 / 3 if each <= 0.5 else (math.exp((each - 0.55991073) / 0.17883277) + 0.28466892) / 12
        for each in colour
    ]
    gain = (0.2627 * scene[0] + 0.678 * scene[1] + 0.0593 * scene[2]) ** 0.2
    return [each * gain * _PEAK_NITS / _WHITE_NITS for each in scene]


def tone_mapped(colour: list[float]) -> list[float]:
    """All channels by the same factor, so that the hue stays."""
    if (most := max(colour)) <= _KNEE:
        return colour
    if most <= 1:
        shown = _KNEE + (most - _KNEE) * (_WHITE - _KNEE) / (1 - _KNEE)
    else:
        shown = min(_WHITE + (1 - _WHITE) * math.log(most, _PEAK_NITS / _WHITE_NITS), 1)
    return [each * shown / most for each in colour]
