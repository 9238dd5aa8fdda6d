"""Convert a picture in any of Pillow's modes to opaque 8-bit sRGB, as a viewer shows it."""

import io
from itertools import chain, product
from typing import Any

from PIL import ExifTags, Image, ImageChops, ImageCms

from vlmdemo.media.decoders.background import WHITE, choose_background
from vlmdemo.media.decoders.colour_spaces import (
    HDR_TRANSFERS,
    SRGB_PRIMARIES,
    SRGB_TRANSFER,
    WIDE_GAMUT_PRIMARIES,
    convert_hdr_to_srgb,
    convert_wide_gamut_to_srgb,
)

_WHITE_IS_ZERO = 0  # This value of a TIFF's PhotometricInterpretation says that its greys are stored inverted.
_DISPLAY_GAMMA = 2.2
_NEGLIGIBLE_GAMMA_CORRECTION = 0.1
_IMPLAUSIBLE_GAMMA_CORRECTION = 3
# An ICC profile is as good as sRGB if it moves no mix of these levels by more than the tolerance.
_PROBE_LEVELS = (48, 96, 160, 224)
_PROBE_TOLERANCE = 2


def convert_to_rgb(image: Image.Image, note_colour_space: bool = True) -> tuple[Image.Image, tuple[str, ...]]:
    """Return the picture in RGB, with a note for each thing that was done to it. It may be the image that was given.

    A caller that writes its own note on the change of colour space sets `note_colour_space` to False.
    """
    notes = []
    info = image.info  # Not every conversion passes it on.
    alpha = _extract_alpha(image)

    if is_high_bit_depth_grey(image):
        image, note = _reduce_to_8_bits(image)
        notes.append(note)
    elif image.mode == "CMYK":
        notes.append("Converted from CMYK to RGB.")
    elif image.mode == "LAB":
        notes.append("Converted from Lab to RGB.")
    image = _ensure_mode(image, _choose_colour_mode(image.mode))

    icc_profile = info.get("icc_profile")
    in_srgb = _apply_icc_profile(image, icc_profile) if icc_profile else _apply_colour_tags(image, info)
    if in_srgb is not None:
        image = in_srgb
        if note_colour_space:
            notes.append("Colours converted from its own profile to sRGB.")
    image = _ensure_mode(image, "RGB")

    if alpha is not None:  # This comes after the colour profile, so that a white background stays white.
        background = choose_background(image, alpha)
        image.paste(background.rgb, mask=ImageChops.invert(alpha))
        reason = "" if background is WHITE else ", as light parts would vanish on white"
        notes.append(f"Transparent parts were put on {background.name}{reason}.")
    return image, tuple(notes)


def is_high_bit_depth_grey(image: Image.Image) -> bool:
    """Return whether the image is in one of Pillow's integer or floating-point modes, which have more than 8 bits."""
    return image.mode.startswith(("I", "F"))


def _choose_colour_mode(mode: str) -> str:
    """Return the mode without alpha or a palette to which a colour profile can be applied."""
    if mode in ("CMYK", "LAB"):
        return mode
    if mode in ("1", "L", "LA"):
        return "L"
    return "RGB"


def _ensure_mode(image: Image.Image, mode: str) -> Image.Image:
    """Convert the image, but do not copy one that already has this mode, as Pillow would."""
    return image if image.mode == mode else image.convert(mode)


def _extract_alpha(image: Image.Image) -> Image.Image | None:
    """Return the alpha channel, or None if the whole picture is opaque."""
    if not image.has_transparency_data:
        return None
    if image.mode.startswith("I"):
        transparent_grey = image.info["transparency"]  # One of the 16-bit greys stands for transparent.
        alpha_by_grey = [0 if grey == transparent_grey else 255 for grey in range(2**16)]
        alpha = image.convert("I").point(alpha_by_grey, "L")
    elif image.mode in ("RGBA", "LA"):
        alpha = image.getchannel("A")
    else:
        alpha = image.convert("RGBA").getchannel("A")
    is_opaque = alpha.getextrema() == (255, 255)
    return None if is_opaque else alpha


def _reduce_to_8_bits(image: Image.Image) -> tuple[Image.Image, str]:
    """Return the greys scaled to 8 bits, and a note on how. Pillow's own conversion would clip them at 255."""
    import numpy as np  # It is slow to import, and a photo does not need it.

    tiff_tags = getattr(image, "tag_v2", {})
    values = np.asarray(image, dtype=np.float32)
    is_float = image.mode == "F"
    bits = 32 if is_float else tiff_tags.get(ExifTags.Base.BitsPerSample, (16,))[0]
    finite_values = values[np.isfinite(values)] if is_float else values
    lowest = float(finite_values.min()) if finite_values.size else 0
    highest = float(finite_values.max()) if finite_values.size else 0

    black: float = 0
    if _is_using_full_range(lowest, highest, bits):
        white = 2**bits - 1
        note = f"Reduced from {bits} to 8 bits."
    elif is_float and lowest >= 0 and highest <= 1:
        white = 1
        note = "Reduced from floating point to 8 bits."
    else:
        black = lowest
        white = highest
        note = f"Its values, {lowest:g} to {highest:g}, were spread from black to white."

    scale = 255 / (white - black) if white != black else 255
    scaled = (values - black) * scale + 0.5  # The half makes the cast below round to the nearest level.
    levels = np.nan_to_num(scaled, copy=False).clip(0, 255).astype(np.uint8)
    if tiff_tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
        levels = 255 - levels
    return Image.fromarray(levels), note


def _is_using_full_range(lowest: float, highest: float, bits: int) -> bool:
    """Return whether the largest value of this bit depth can be taken for white.

    Scientific cameras store 10 or 12 bits in 16, which would leave the picture all but black. So the values must
    reach a sixteenth of the range, unless they are all the same.
    """
    if bits > 16 or lowest < 0 or highest >= 2**bits:
        return False
    return highest >= 2**bits / 16 or lowest == highest


def _apply_icc_profile(image: Image.Image, icc_profile: bytes) -> Image.Image | None:
    """Return the picture converted from its ICC profile to sRGB, or None if that would change nothing."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile))
        is_grey_with_rgb_profile = image.mode == "L" and source.profile.xcolor_space.strip() == "RGB"
        mode = "RGB" if is_grey_with_rgb_profile else image.mode
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
        if mode == "RGB" and _is_nearly_identity(transform):
            return None
        return transform.apply(_ensure_mode(image, mode))
    except (OSError, ValueError, TypeError, ImageCms.PyCMSError):
        return None  # Viewers also ignore a profile that is broken or meant for another mode.


def _is_nearly_identity(transform: ImageCms.ImageCmsTransform) -> bool:
    colours = list(product(_PROBE_LEVELS, repeat=3))
    probe = Image.frombytes("RGB", (len(colours), 1), bytes(chain.from_iterable(colours)))
    changes = ImageChops.difference(probe, transform.apply(probe))
    return max(changes.tobytes()) <= _PROBE_TOLERANCE


def _apply_colour_tags(image: Image.Image, info: dict[Any, Any]) -> Image.Image | None:
    """Return a picture that has no ICC profile converted to sRGB, or None if nothing says that it is anything else.

    Video, AVIF and HEIC name their colour space by H.273 codes, and a PNG may state a gamma.
    """
    codes = info.get("nclx_profile") or {}
    primaries = codes.get("color_primaries", SRGB_PRIMARIES)
    transfer = codes.get("transfer_characteristics", SRGB_TRANSFER)
    if transfer in HDR_TRANSFERS:
        return convert_hdr_to_srgb(image, primaries, transfer)
    if primaries in WIDE_GAMUT_PRIMARIES and image.mode == "RGB":
        return convert_wide_gamut_to_srgb(image, primaries)
    return _apply_png_gamma(image, info)


def _apply_png_gamma(image: Image.Image, info: dict[Any, Any]) -> Image.Image | None:
    """Return the picture corrected for its `gAMA` chunk, or None if that needs no correction."""
    file_gamma = info.get("gamma")
    if not file_gamma or "srgb" in info:  # An `sRGB` chunk overrides the gamma.
        return None
    exponent = 1 / (_DISPLAY_GAMMA * file_gamma)
    correction = abs(exponent - 1)
    if not _NEGLIGIBLE_GAMMA_CORRECTION < correction < _IMPLAUSIBLE_GAMMA_CORRECTION:
        return None
    return image.point(lambda level: round(255 * (level / 255) ** exponent))
