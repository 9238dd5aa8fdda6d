"""Convert wide-gamut and HDR colours to sRGB.

Video, AVIF and HEIC name their colour space by two code numbers from ITU-T H.273. The *primaries* say which red, green
and blue are meant, and the *transfer* says how a stored *signal* from 0 to 1 relates to linear *light*.

FFmpeg's own conversion is not used. It shifts the colours that sRGB can show, and either clips HDR or halves its white.
"""

import math
from collections.abc import Sequence
from functools import cache

from PIL import Image, ImageFilter

Colour = Sequence[float]  # red, green, blue

SRGB_PRIMARIES = 1
_BT2020_PRIMARIES = 9
_DISPLAY_P3_PRIMARIES = 12
WIDE_GAMUT_PRIMARIES = (_BT2020_PRIMARIES, _DISPLAY_P3_PRIMARIES)

SRGB_TRANSFER = 13
_PQ_TRANSFER = 16  # the perceptual quantizer
_HLG_TRANSFER = 18  # hybrid log-gamma
HDR_TRANSFERS = (_PQ_TRANSFER, _HLG_TRANSFER)

# These matrices take linear light to sRGB's primaries.
_IDENTITY_MATRIX = ((1, 0, 0), (0, 1, 0), (0, 0, 1))
_MATRIX_BY_PRIMARIES = {
    _BT2020_PRIMARIES: ((1.6605, -0.5876, -0.0728), (-0.1246, 1.1329, -0.0083), (-0.0182, -0.1006, 1.1187)),
    _DISPLAY_P3_PRIMARIES: ((1.2249, -0.2249, 0.0), (-0.0421, 1.0421, 0.0), (-0.0196, -0.0786, 1.0983)),
}

# These constants of PQ and HLG have the names that ITU-R BT.2100 gives them.
_PQ_M1 = 0.1593017578
_PQ_M2 = 78.84375
_PQ_C1 = 0.8359375
_PQ_C2 = 18.8515625
_PQ_C3 = 18.6875
_PQ_MAX_NITS = 10_000
_HLG_A = 0.17883277
_HLG_B = 0.28466892
_HLG_C = 0.55991073
_HLG_GAIN_EXPONENT = 0.2  # This is the system gamma less 1, for a display of `_PEAK_NITS`.

# Light is measured in multiples of paper white, the reference white of ITU-R BT.2408.
_PAPER_WHITE_NITS = 203
_PEAK_NITS = 1000  # Highlights stay apart up to this brightness.
_KNEE = 0.7  # Tone mapping leaves light unchanged up to here.
_MAPPED_PAPER_WHITE = 0.875  # It dims paper white to this, which leaves room for the highlights.

# A lookup table has this many entries along each axis, one for every fifth level. Grey has its chroma at 130 rather
# than the usual 128, so that it lies exactly on an entry.
_TABLE_SIZE = 52
_GREY_CHROMA = 130
# These are the BT.601 weights of red, green and blue, and an offset. Pillow's own YCbCr mode rounds down, which would
# shift HDR's colours.
_TO_Y = (0.299, 0.587, 0.114, 0)
_TO_CB = (-0.168736, -0.331264, 0.5, _GREY_CHROMA)
_TO_CR = (0.5, -0.418688, -0.081312, _GREY_CHROMA)
_MAX_SIGNAL = 1.1  # Some entries of a table over YCbCr lie outside RGB's range, and are clamped to this.


def convert_wide_gamut_to_srgb(image: Image.Image, primaries: int) -> Image.Image:
    return image.filter(_build_wide_gamut_table(primaries))


def convert_hdr_to_srgb(image: Image.Image, primaries: int, transfer: int) -> Image.Image:
    """Return the picture in sRGB, with its highlights dimmed to fit.

    The lookup table is over YCbCr. Tone mapping has a crease along the greys, which run diagonally through a table
    over RGB, and interpolating across that crease would put stripes in a sky.
    """
    rgb = image.convert("RGB")
    ycbcr = rgb.convert("RGB", matrix=(*_TO_Y, *_TO_CB, *_TO_CR))  # The mode stays RGB, but the channels are Y, Cb, Cr.
    return ycbcr.filter(_build_hdr_table(primaries, transfer))


@cache
def _build_wide_gamut_table(primaries: int) -> ImageFilter.Color3DLUT:
    def convert(red: float, green: float, blue: float) -> tuple[float, ...]:
        light = [_decode_srgb(signal) for signal in (red, green, blue)]
        light = _convert_primaries(light, primaries)
        return tuple(_encode_srgb(channel) for channel in light)

    return ImageFilter.Color3DLUT.generate(_TABLE_SIZE, convert)


@cache
def _build_hdr_table(primaries: int, transfer: int) -> ImageFilter.Color3DLUT:
    decode = _decode_pq if transfer == _PQ_TRANSFER else _decode_hlg

    def convert(luma: float, blue_chroma: float, red_chroma: float) -> tuple[float, ...]:
        light = decode(_convert_ycbcr_to_rgb(luma, blue_chroma, red_chroma))
        light = _convert_primaries(light, primaries)
        light = _tone_map(light)
        return tuple(_encode_srgb(channel) for channel in light)

    return ImageFilter.Color3DLUT.generate(_TABLE_SIZE, convert)


def _convert_ycbcr_to_rgb(luma: float, blue_chroma: float, red_chroma: float) -> list[float]:
    """Undo `_TO_Y`, `_TO_CB` and `_TO_CR`, for signals from 0 to 1."""
    blue_difference = blue_chroma - _GREY_CHROMA / 255
    red_difference = red_chroma - _GREY_CHROMA / 255
    red = luma + 1.402 * red_difference
    green = luma - 0.344136 * blue_difference - 0.714136 * red_difference
    blue = luma + 1.772 * blue_difference
    return [min(max(signal, 0), _MAX_SIGNAL) for signal in (red, green, blue)]


def _convert_primaries(light: Colour, primaries: int) -> list[float]:
    red, green, blue = light
    matrix = _MATRIX_BY_PRIMARIES.get(primaries, _IDENTITY_MATRIX)
    return [row[0] * red + row[1] * green + row[2] * blue for row in matrix]


def _decode_srgb(signal: float) -> float:
    """Return the light for a signal, by sRGB's transfer function (IEC 61966-2-1)."""
    if signal < 0.04045:
        return signal / 12.92
    return ((signal + 0.055) / 1.055) ** 2.4


def _encode_srgb(light: float) -> float:
    """Return the signal for some light. Light below 0 is of a colour that sRGB cannot show, and is clipped."""
    if light < 0.00313:
        return max(light, 0) * 12.92
    return 1.055 * light ** (1 / 2.4) - 0.055


def _decode_pq(signals: Colour) -> list[float]:
    """Return the light for PQ signals, by the EOTF of BT.2100."""
    light = []
    for signal in signals:
        root = signal ** (1 / _PQ_M2)
        share_of_max = (max(root - _PQ_C1, 0) / (_PQ_C2 - _PQ_C3 * root)) ** (1 / _PQ_M1)
        light.append(share_of_max * _PQ_MAX_NITS / _PAPER_WHITE_NITS)
    return light


def _decode_hlg(signals: Colour) -> list[float]:
    """Return the light for HLG signals. BT.2100's inverse OETF gives the scene's light, and its OOTF the display's."""
    scene_light = []
    for signal in signals:
        if signal <= 0.5:
            scene_light.append(signal**2 / 3)
        else:
            scene_light.append((math.exp((signal - _HLG_C) / _HLG_A) + _HLG_B) / 12)
    red, green, blue = scene_light
    luminance = 0.2627 * red + 0.678 * green + 0.0593 * blue
    gain = luminance**_HLG_GAIN_EXPONENT
    return [channel * gain * _PEAK_NITS / _PAPER_WHITE_NITS for channel in scene_light]


def _tone_map(light: list[float]) -> list[float]:
    """Return the light dimmed to at most 1. All channels are dimmed by the same factor, so that the hue stays.

    The curve is linear from the knee to paper white, and logarithmic from there to the peak.
    """
    brightest = max(light)
    if brightest <= _KNEE:
        return light
    if brightest <= 1:
        mapped = _KNEE + (brightest - _KNEE) * (_MAPPED_PAPER_WHITE - _KNEE) / (1 - _KNEE)
    else:
        share_of_headroom = math.log(brightest, _PEAK_NITS / _PAPER_WHITE_NITS)
        mapped = min(_MAPPED_PAPER_WHITE + (1 - _MAPPED_PAPER_WHITE) * share_of_headroom, 1)
    return [channel * mapped / brightest for channel in light]
