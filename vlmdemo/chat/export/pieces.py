"""What both kinds of script are made of. Text from a user gets into one only through `literal`."""

import textwrap
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from vlmdemo.chat.exchange import Exchange
from vlmdemo.families.layout import Visual
from vlmdemo.families.request import TASKS_WITH_OBJECT
from vlmdemo.media import Clip, Picture

_WIDTH = 110
_PICTURE = """
def picture(path):
    return ImageOps.exif_transpose(Image.open(path)).convert("RGB")
"""
_PAGE = """
def page(path, number, width):
    sheet = pypdfium2.PdfDocument(path)[number - 1]
    return sheet.render(scale=(width - 0.01) / sheet.get_width()).to_pil().convert("RGB")
"""
_FRAMES = """
def frames(path, numbers):
    with av.open(path) as video:
        wanted = ((at, frame) for at, frame in enumerate(video.decode(video=0)) if at in numbers)
        found = {at: frame.to_image().rotate(frame.rotation, expand=True) for at, frame in wanted}
    return [found[number] for number in numbers]
"""
_HELPERS = {
    "picture": (_PICTURE, "from PIL import Image, ImageOps"),
    "page": (_PAGE, "import pypdfium2"),
    "frames": (_FRAMES, "import av"),
}


class Raw(str):
    """Code, to be written as it is."""


def literal(value: Any, indent: int = 0) -> str:
    if isinstance(value, Raw):
        return value
    if isinstance(value, str):
        text = repr(value)
        return text if '"' in value or text[0] == '"' else f'"{text[1:-1]}"'
    if isinstance(value, dict):
        return _bracketed(
            "{", [f"{literal(key)}: {literal(each, indent + 4)}" for key, each in value.items()], "}", indent
        )
    if isinstance(value, list | tuple):
        return _bracketed("[", [literal(each, indent + 4) for each in value], "]", indent)
    return repr(value)


def call(function: str, *given: Any, **named: Any) -> str:
    arguments = [literal(each, 4) for each in given] + [f"{name}={literal(each, 4)}" for name, each in named.items()]
    return _bracketed(f"{function}(", arguments, ")", 0)


def _bracketed(opening: str, items: list[str], closing: str, indent: int) -> str:
    line, pad = opening + ", ".join(items) + closing, " " * indent
    if "\n" not in line and len(line) + indent < _WIDTH - 12:
        return line
    if all(map(str.isdigit, items)):
        items = [each.rstrip(",") for each in textwrap.wrap(", ".join(items), _WIDTH - indent - 4)]
    return opening + "\n" + "".join(f"{pad}    {each},\n" for each in items) + pad + closing


def comment(text: str) -> str:
    return textwrap.fill(
        " ".join(text.split()),
        _WIDTH,
        initial_indent="# ",
        subsequent_indent="# ",
        break_long_words=False,
        break_on_hyphens=False,
    )


class Inputs:
    """The lines that read the files. Each input is a variable: a picture, or a list of frames."""

    def __init__(self, visuals: Sequence[Visual], files: Sequence[str], sized: Iterable[bool]) -> None:
        self._visuals, self._paths = visuals, {Path(file).resolve(): file for file in files}
        self.names = [f"{'clip' if each.layout.frames else 'image'}_{at}" for at, each in enumerate(visuals, 1)]
        self.lines = "\n".join(map(self._reading, self.names, visuals, sized))
        used = [_HELPERS[name] for name in _HELPERS if name in map(_reader, visuals)]
        self.helpers, self.imports = [code.strip() for code, _ in used], [line for _, line in used]

    def pip_install(self, *packages: str) -> str:
        """A comment that names these, and those that read the files."""
        readers = (line.removeprefix("import ") for line in self.imports if line.startswith("import "))
        return comment(" ".join(["pip install", *packages, "pillow", *readers]))

    def placeholders(self) -> Iterator[tuple[str, bool]]:
        """The code for each of the prompt's placeholders, and whether it is a video."""
        for name, visual in zip(self.names, self._visuals, strict=True):
            if visual.layout.stills:
                yield from ((f"{name}[{at}]", False) for at in range(visual.layout.group_count))
            else:
                yield name, visual.layout.is_video

    def _reading(self, name: str, visual: Visual, sized: bool) -> str:
        media, layout = visual.media, visual.layout
        path = self._paths.get(media.path.resolve(), media.path.name)
        changes = f".crop({tuple(media.box)})" if media.region and media.region.box else ""
        changes += f".resize({layout.resized})" if sized and layout.resized != media.size else ""
        if isinstance(media, Clip):
            times = ", ".join(f"{time:.1f}" for time in layout.times[:3]) + (" ..." if layout.times[3:] else "")
            code = f"{name} = {call('frames', path, layout.frames)}  # at {times} s"
            return code + (f"\n{name} = [frame{changes} for frame in {name}]" if changes else "")
        arguments = [media.page or 1, media.whole.size[0]] if _reader(visual) == "page" else []
        return f"{name} = {call(_reader(visual), path, *arguments)}{changes}"


def _reader(visual: Visual) -> str:
    if isinstance(visual.media, Clip):
        return "frames"
    return "page" if visual.media.path.suffix.lower() == ".pdf" else "picture"


def differences(exchange: Exchange) -> Iterator[str]:
    """Why neither kind of script may give the same tokens."""
    started = exchange.answer.started
    assert started
    if started.options.sampling.temperature:
        yield "it samples, with other random numbers"
    if started.precision == "4bit-int4":
        yield "the answer came from an int4 method that only vlmdemo has"
    if any(visual.pruning for visual in started.visuals):
        yield "the clip was pruned, and here it keeps every token"
    for visual in started.visuals:
        media = visual.media
        plain = media.path.suffix.lower() in (".jpg", ".jpeg", ".png", ".webp") or not isinstance(media, Picture)
        if media.notes or not plain or visual.layout.canvas != media.size:
            yield "a file was rendered, converted or padded in a way that these few lines leave out"
            break


def coordinates(exchange: Exchange) -> str:
    """The lines that print the answer's places in pixels, if it has or was asked for any."""
    family, visuals = exchange.family, exchange.visuals
    has_places = exchange.marks or exchange.question.task in TASKS_WITH_OBJECT
    if not (has_places and visuals and family and family.grounding.parser_script):
        return ""
    (left, top), (right, bottom) = (visuals[-1].media.map_to_whole(*at) for at in ((0, 0), visuals[-1].layout.canvas))
    return (
        "def in_pixels(x, y):\n"
        '    """From thousandths of what the model was shown to the pixels of the whole, upright file."""\n'
        f"    return {left:g} + float(x) * {right - left:g} / 1000, {top:g} + float(y) * {bottom - top:g} / 1000\n\n\n"
        + family.grounding.parser_script.strip()
    )


def assembled(
    head: str, reasons: Sequence[str], imports: Iterable[str], helpers: Sequence[str], steps: Sequence[str], last: str
) -> str:
    differs = comment(f"This may not give the same tokens: {'; '.join(reasons)}.") + "\n" if reasons else ""
    names = sorted({*imports, *(["import re"] if last else [])}, key=lambda line: (line.startswith("from"), line))
    standard = [line for line in names if line.split()[1] in ("base64", "io", "os", "re")]
    groups = ("\n".join(each) for each in (standard, [line for line in names if line not in standard]) if each)
    parts = [differs + head + "\n" + "\n\n".join(groups), *helpers, "\n\n".join(filter(None, steps)), last]
    return "\n\n\n".join(filter(None, parts)) + "\n"
