"""The pieces that both kinds of script have: reading the files, the known differences, and printing the marks."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from vlmdemo.chat.exchange import Exchange
from vlmdemo.chat.export.source_code import format_call, format_comment
from vlmdemo.engine.answer import Started
from vlmdemo.families.layout import Visual
from vlmdemo.families.request import TASKS_WITH_OBJECT
from vlmdemo.media import Clip, Picture

_PLAIN_PICTURE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp")
_SHOWN_FRAME_TIMES = 3


class _FileReader(NamedTuple):
    """A function that a script defines in order to read one kind of file."""

    name: str
    source: str
    import_line: str
    package: str | None  # What it needs installed besides Pillow.


_PICTURE_READER = _FileReader(
    name="picture",
    source="""def picture(path):
    return ImageOps.exif_transpose(Image.open(path)).convert("RGB")""",
    import_line="from PIL import Image, ImageOps",
    package=None,
)
# PDFium rounds the rendered size up, so the script asks for slightly less than the width.
_PAGE_READER = _FileReader(
    name="page",
    source="""def page(path, number, width):
    sheet = pypdfium2.PdfDocument(path)[number - 1]
    return sheet.render(scale=(width - 0.01) / sheet.get_width()).to_pil().convert("RGB")""",
    import_line="import pypdfium2",
    package="pypdfium2",
)
_FRAMES_READER = _FileReader(
    name="frames",
    source="""def frames(path, numbers):
    with av.open(path) as video:
        wanted = ((at, frame) for at, frame in enumerate(video.decode(video=0)) if at in numbers)
        found = {at: frame.to_image().rotate(frame.rotation, expand=True) for at, frame in wanted}
    return [found[number] for number in numbers]""",
    import_line="import av",
    package="av",
)


class Placeholder(NamedTuple):
    """What fills one of a prompt's places for media."""

    expression: str  # The script's code for it, such as "image_1" or "clip_2[0]".
    is_video: bool


class InputCode:
    """The part of a script that reads the inputs. Each becomes a variable that holds a picture or a list of frames."""

    def __init__(self, visuals: Sequence[Visual], files: Sequence[str], should_resize: Sequence[bool]) -> None:
        """`files` are paths as the user wrote them. `should_resize` tells for each input if the script resizes it."""
        self._visuals = visuals
        self._written_paths = {Path(file).resolve(): file for file in files}
        self._variables = [_name_variable(visual, number) for number, visual in enumerate(visuals, start=1)]
        used_readers = {_choose_reader(visual) for visual in visuals}
        self._readers = [reader for reader in (_PICTURE_READER, _PAGE_READER, _FRAMES_READER) if reader in used_readers]

        self.imports = [reader.import_line for reader in self._readers]
        self.helpers = [reader.source for reader in self._readers]
        self.assignments = "\n".join(
            self._write_assignment(variable, visual, resize)
            for variable, visual, resize in zip(self._variables, visuals, should_resize, strict=True)
        )

    def write_install_comment(self, packages: Sequence[str]) -> str:
        """Return a comment with the pip command for these packages and for those that read the files."""
        reader_packages = [reader.package for reader in self._readers if reader.package]
        return format_comment(" ".join(["pip install", *packages, "pillow", *reader_packages]))

    def iter_placeholders(self) -> Iterator[Placeholder]:
        """Yield the prompt's placeholders in order. A clip that is sent as separate images has one for each."""
        for variable, visual in zip(self._variables, self._visuals, strict=True):
            if visual.layout.stills:
                for index in range(visual.layout.group_count):
                    yield Placeholder(f"{variable}[{index}]", is_video=False)
            else:
                yield Placeholder(variable, visual.layout.is_video)

    def _write_assignment(self, variable: str, visual: Visual, resize: bool) -> str:
        media = visual.media
        layout = visual.layout
        path = self._written_paths.get(media.path.resolve(), media.path.name)
        method_calls = ""
        if media.region and media.region.box:
            method_calls += f".crop({tuple(media.box)})"
        if resize and layout.resized != media.size:
            method_calls += f".resize({layout.resized})"

        reader = _choose_reader(visual)
        if reader is _PICTURE_READER:
            return f"{variable} = {format_call(reader.name, path)}{method_calls}"
        if reader is _PAGE_READER:
            width = media.whole.size[0]
            return f"{variable} = {format_call(reader.name, path, media.page or 1, width)}{method_calls}"
        code = f"{variable} = {format_call(reader.name, path, layout.frames)}  # at {_show_times(layout.times)} s"
        if method_calls:
            code += f"\n{variable} = [frame{method_calls} for frame in {variable}]"
        return code


def _name_variable(visual: Visual, number: int) -> str:
    return f"clip_{number}" if visual.layout.frames else f"image_{number}"


def _choose_reader(visual: Visual) -> _FileReader:
    if isinstance(visual.media, Clip):
        return _FRAMES_READER
    if visual.media.path.suffix.lower() == ".pdf":
        return _PAGE_READER
    return _PICTURE_READER


def _show_times(times_s: Sequence[float]) -> str:
    shown = ", ".join(f"{time_s:.1f}" for time_s in times_s[:_SHOWN_FRAME_TIMES])
    return f"{shown} ..." if len(times_s) > _SHOWN_FRAME_TIMES else shown


def get_base_revision(started: Started) -> str:
    """Return the model's part of the answer's revision, which may be "MODEL+ADAPTER". It is empty if unknown."""
    return (started.revision or "").partition("+")[0]


def list_differences(started: Started) -> list[str]:
    """Return the reasons why a script of either kind may not give the same tokens as the answer."""
    differences = []
    if started.options.temperature:
        differences.append("it samples, with other random numbers")
    if started.precision == "4bit-int4":
        differences.append("the answer came from an int4 method that only vlmdemo has")
    if any(visual.pruning for visual in started.visuals):
        differences.append("the clip was pruned, and here it keeps every token")
    if any(_needs_special_handling(visual) for visual in started.visuals):
        differences.append("a file was rendered, converted or padded in a way that these few lines leave out")
    return differences


def _needs_special_handling(visual: Visual) -> bool:
    """Tell whether vlmdemo did more to an input than the script's reader does."""
    media = visual.media
    has_unusual_format = isinstance(media, Picture) and media.path.suffix.lower() not in _PLAIN_PICTURE_SUFFIXES
    is_padded = visual.layout.canvas != media.size
    return bool(media.notes) or has_unusual_format or is_padded


def write_mark_parser(exchange: Exchange) -> str:
    """Return the code that prints an answer's marks in pixels. It is empty if no marks were found or asked for.

    The family's `parser_script` relies on the script to define `answer` and `in_pixels`, and to import `re`.
    """
    family = exchange.family
    expects_marks = exchange.marks or exchange.question.task in TASKS_WITH_OBJECT
    if not (expects_marks and exchange.visuals and family and family.grounding.parser_script):
        return ""
    visual = exchange.visuals[-1]
    left, top = visual.media.map_to_whole(0, 0)
    right, bottom = visual.media.map_to_whole(*visual.layout.canvas)
    return (
        "def in_pixels(x, y):\n"
        '    """From thousandths of what the model was shown to the pixels of the whole, upright file."""\n'
        f"    return {left:g} + float(x) * {right - left:g} / 1000, {top:g} + float(y) * {bottom - top:g} / 1000\n\n\n"
        + family.grounding.parser_script.strip()
    )
