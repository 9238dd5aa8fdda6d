"""Any of Pillow's modes to 8-bit sRGB, as a viewer shows it."""

import io

from PIL import Image, ImageChops, ImageCms

ON_WHITE = "Transparent parts were put on white."


def to_rgb(image: Image.Image) -> tuple[Image.Image, tuple[str, ...]]:
    """With a note for each thing that was done. The image given may be the one returned."""
    notes, profile, alpha = [], image.info.get("icc_profile"), _alpha(image)
    if image.mode.startswith(("I", "F")):
        image, note = _to_8_bits(image)
        notes.append(note)
    elif image.mode in ("CMYK", "LAB"):
        notes.append(f"Converted from {'CMYK' if image.mode == 'CMYK' else 'Lab'} to RGB.")
    base = image.mode if image.mode in ("CMYK", "LAB") else "L" if image.mode in ("1", "L", "LA") else "RGB"
    image = image if image.mode == base else image.convert(base)
    if profile and (managed := _to_srgb(image, profile)):
        image = managed
        notes.append("Colours converted from its own profile to sRGB.")
    image = image if image.mode == "RGB" else image.convert("RGB")
    if alpha:  # after the profile, so that white is white
        image.paste("white", mask=ImageChops.invert(alpha))
        notes.append(ON_WHITE)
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
    bits = getattr(image, "tag_v2", {}).get(258, (16,))[0] if image.mode != "F" else 32  # BitsPerSample
    values = image.convert("I").convert("F") if image.mode != "F" else image
    low, high = map(float, values.getextrema())  # type: ignore[arg-type]
    if bits <= 16 and low >= 0 and high < 2**bits:
        low, high, note = 0, 2**bits - 1, f"Reduced from {bits} to 8 bits."
    elif image.mode == "F" and low >= 0 and high <= 1:
        low, high, note = 0, 1, "Reduced from floating point to 8 bits."
    else:
        note = f"Its values, {low:g} to {high:g}, were spread from black to white."
    scale = 255 / (high - low or 1)
    return values.point(lambda value: value * scale + (0.5 - low * scale)).convert("L"), note


def _to_srgb(image: Image.Image, profile: bytes) -> Image.Image | None:
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if ImageCms.getProfileDescription(source).lower().startswith("srgb") and image.mode == "RGB":
            return None
        if image.mode == "L" and source.profile.xcolor_space.strip() == "RGB":
            image = image.convert("RGB")
        return ImageCms.profileToProfile(image, source, ImageCms.createProfile("sRGB"), outputMode="RGB")
    except (OSError, ValueError, TypeError, ImageCms.PyCMSError):
        return None  # viewers also ignore a profile that is broken or meant for another mode
