"""Any of Pillow's modes to 8-bit sRGB, as a viewer shows it."""

import io
from functools import cache
from itertools import chain, product
from operator import mul
from typing import Any

from PIL import Image, ImageChops, ImageCms, ImageFilter

from vlmdemo.media import hdr
from vlmdemo.media.colour_codes import HDR_TRANSFERS, WIDE_PRIMARIES
from vlmdemo.media.decoders.background import BACKINGS, backing_for

CONVERTED = "Colours converted from its own profile to sRGB."
_BITS, _PHOTOMETRIC, _WHITE_IS_ZERO = 258, 262, 0  # of a TIFF
_STEPS, _NEUTRAL = 52, 130  # of a colour table, and the chroma of grey, which lies exactly on one of them
# Pillow's own YCbCr mode rounds down, which shifts HDR's colours.
_TO_YCBCR = (0.299, 0.587, 0.114, 0, -0.168736, -0.331264, 0.5, _NEUTRAL, 0.5, -0.418688, -0.081312, _NEUTRAL)


def to_rgb(image: Image.Image) -> tuple[Image.Image, tuple[str, ...]]:
    """With a note for each thing that was done. The image given may be the one returned."""
    notes, info, alpha = [], image.info, _alpha(image)
    if image.mode.startswith(("I", "F")):
        image, note = _to_8_bits(image)
        notes.append(note)
    elif image.mode in ("CMYK", "LAB"):
        notes.append(f"Converted from {'CMYK' if image.mode == 'CMYK' else 'Lab'} to RGB.")
    base = image.mode if image.mode in ("CMYK", "LAB") else "L" if image.mode in ("1", "L", "LA") else "RGB"
    image = image if image.mode == base else image.convert(base)
    profile = info.get("icc_profile")
    if managed := _by_profile(image, profile) if profile else _by_tags(image, info):
        image = managed
        notes.append(CONVERTED)
    image = image if image.mode == "RGB" else image.convert("RGB")
    if alpha:  # after the profile, so that white is white
        backing = backing_for(image, alpha)
        image.paste((BACKINGS[backing],) * 3, mask=ImageChops.invert(alpha))
        why = "" if backing == "white" else ", as light parts would vanish on white"
        notes.append(f"Transparent parts were put on {backing}{why}.")
    return image, tuple(notes)


def _alpha(image: Image.Image) -> Image.Image | None:
    """None where all is opaque."""
    if not image.has_transparency_data:
        return None
    if image.mode.startswith("I"):  # one 16-bit grey stands for transparent
        alpha = image.convert("I").point([255 * (each != image.info["transparency"]) for each in range(2**16)], "L")
    else:
        alpha = (image if image.mode in ("RGBA", "LA") else image.convert("RGBA")).getchannel("A")
    return None if alpha.getextrema() == (255, 255) else alpha


def _to_8_bits(image: Image.Image) -> tuple[Image.Image, str]:
    """A plain conversion would clip at 255."""
    import numpy as np  # slow to import, and a photo does not need it

    tags, values = getattr(image, "tag_v2", {}), np.asarray(image, dtype=np.float32)
    bits = tags.get(_BITS, (16,))[0] if image.mode != "F" else 32
    finite = values[np.isfinite(values)] if image.mode == "F" else values
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0, 0)
    # Scientific cameras store 10 or 12 bits in 16, which would leave the picture all but black.
    if bits <= 16 and low >= 0 and high < 2**bits and (high >= 2 ** (bits - 4) or low == high):
        low, high, note = 0, 2**bits - 1, f"Reduced from {bits} to 8 bits."
    elif image.mode == "F" and low >= 0 and high <= 1:
        low, high, note = 0, 1, "Reduced from floating point to 8 bits."
    else:
        note = f"Its values, {low:g} to {high:g}, were spread from black to white."
    shades = np.nan_to_num((values - low) * (255 / (high - low or 1)) + 0.5, copy=False).clip(0, 255).astype(np.uint8)
    return Image.fromarray(~shades if tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO else shades), note


def _by_profile(image: Image.Image, profile: bytes) -> Image.Image | None:
    """None where that would change nothing."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        mode = "RGB" if image.mode == "L" and source.profile.xcolor_space.strip() == "RGB" else image.mode
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
        if mode == "RGB":
            probe = Image.frombytes("RGB", (64, 1), bytes(chain(*product((48, 96, 160, 224), repeat=3))))
            if max(ImageChops.difference(probe, transform.apply(probe)).tobytes()) <= 2:
                return None
        return transform.apply(image if image.mode == mode else image.convert(mode))
    except (OSError, ValueError, TypeError, ImageCms.PyCMSError):
        return None  # viewers also ignore a profile that is broken or meant for another mode


def _by_tags(image: Image.Image, info: dict[Any, Any]) -> Image.Image | None:
    """AVIF and HEIC name their colours by video's code numbers, and a PNG may state a gamma."""
    codes = info.get("nclx_profile") or {}
    primaries, transfer = codes.get("color_primaries", 1), codes.get("transfer_characteristics", 13)
    if transfer in HDR_TRANSFERS:
        return image.convert("RGB").convert("RGB", _TO_YCBCR).filter(_to_srgb(primaries, transfer))
    if primaries in WIDE_PRIMARIES and image.mode == "RGB":
        return image.filter(_to_srgb(primaries, None))
    power = 1 / (2.2 * (info.get("gamma") or 1 / 2.2))
    if "srgb" in info or not 0.1 < abs(power - 1) < 3:
        return None
    return image.point(lambda value: round(255 * (value / 255) ** power))


@cache
def _to_srgb(primaries: int, hdr_transfer: int | None) -> ImageFilter.Color3DLUT:
    """FFmpeg's own conversion shifts the colours that sRGB can show, and either clips HDR or halves its white."""
    rows = WIDE_PRIMARIES.get(primaries, ((1, 0, 0), (0, 1, 0), (0, 0, 1)))

    def convert(*colour: float) -> tuple[float, ...]:
        if hdr_transfer:
            light = hdr.light(_from_ycbcr(*colour), hdr_transfer)
        else:
            light = [each / 12.92 if each < 0.04045 else ((each + 0.055) / 1.055) ** 2.4 for each in colour]
        mixed = [sum(map(mul, row, light)) for row in rows]
        mixed = hdr.tone_mapped(mixed) if hdr_transfer else mixed
        return tuple(max(each, 0) * 12.92 if each < 0.00313 else 1.055 * each ** (1 / 2.4) - 0.055 for each in mixed)

    return ImageFilter.Color3DLUT.generate(_STEPS, convert)


def _from_ycbcr(luma: float, blue: float, red: float) -> list[float]:
    """Tone mapping has a crease along the greys. Across a table of RGB, interpolating it would stripe a sky."""
    blue, red = blue - _NEUTRAL / 255, red - _NEUTRAL / 255
    colour = luma + 1.402 * red, luma - 0.344136 * blue - 0.714136 * red, luma + 1.772 * blue
    return [min(max(each, 0), 1.1) for each in colour]
