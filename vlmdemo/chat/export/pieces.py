"""The pieces that both kinds of script have: the known differences, and printing the marks."""

from vlmdemo.chat.exchange import Exchange
from vlmdemo.chat.export.source_code import Code, format_value
from vlmdemo.engine.answer import Started
from vlmdemo.engine.reasoning import CLOSE_REASONING, REASONING_TAGS
from vlmdemo.families.grounding import COORDINATE_SCALE, Extent
from vlmdemo.families.layout import Visual
from vlmdemo.families.request import TASKS_WITH_OBJECT

_EARLY_FINISHES = ("repeat", "time", "stopped", "error")

_IN_PIXELS_HELPER = '''def in_pixels(x, y, index={index}):
    """Convert {units} of an image to the pixels of the whole, upright file."""
    left, top, right, bottom, width, height = areas[index]
    x = min(max(left + float(x) * width / {x_extent}, left), right)
    y = min(max(top + float(y) * height / {y_extent}, top), bottom)
    return round(float(x), 2), round(float(y), 2)'''


def get_base_revision(started: Started) -> str:
    """Return the model's part of the answer's revision, which may be "MODEL+ADAPTER". It is empty if unknown."""
    return (started.revision or "").partition("+")[0]


def choose_max_tokens(exchange: Exchange) -> int:
    """Return the limit on the answer's length. An answer that was continued has outgrown its own."""
    started = exchange.answer.started
    assert started
    return max(started.options.max_new_tokens or 0, len(exchange.answer.token_ids))


def list_differences(exchange: Exchange) -> list[str]:
    """Return the reasons why a script of either kind may not give the same tokens as the answer."""
    started = exchange.answer.started
    assert started
    differences = []
    if started.options.temperature:
        differences.append("it samples, with other random numbers")
    if started.precision == "4bit-int4":
        differences.append("the answer came from an int4 method that only vlmdemo has")
    if exchange.answer.finish in _EARLY_FINISHES:
        differences.append("the answer was ended early, and here it goes on")
    return differences


def write_mark_parser(exchange: Exchange) -> str:
    """Return the code that prints an answer's marks in pixels. It is empty if no marks were found or asked for.

    The grounding's part of it relies on the script to define `answer`, `areas` and `in_pixels`, and to import `re`.
    """
    grounding = exchange.grounding
    parser_script = grounding.write_parser_script()
    marks = exchange.grounding_result.marks
    expects_marks = marks or exchange.question.task in TASKS_WITH_OBJECT
    if not (expects_marks and exchange.visuals and parser_script):
        return ""
    areas = []
    extents = []
    last_area_indices = []  # For each input.
    for visual in exchange.visuals:
        image_count = visual.layout.group_count if visual.layout.stills else 1
        areas += [_write_area(visual)] * image_count
        extents += [grounding.measure_extent(visual)] * image_count
        last_area_indices.append(len(areas) - 1)
    # Where a format does not say which input it means, the script assumes the same one as we did.
    default_index = last_area_indices[marks[0].input if marks else -1]
    sections = [
        "# For what the model sees of each image: its left, top, right and bottom in the file, and its padded size.\n"
        f"areas = {format_value(areas)}",
        _write_in_pixels(extents, default_index),
        f"{_write_reasoning_removal(exchange)}\n{parser_script.strip()}",
    ]
    return "\n\n\n".join(sections)


def _write_reasoning_removal(exchange: Exchange) -> str:
    """Return the line that drops the reasoning, which ends with the tag that it ended with in this answer."""
    answer = exchange.answer
    reasoning_part = answer.written[: answer.reply.text_start]
    closing_tag = next((tag for tag in REASONING_TAGS.values() if tag in reasoning_part), CLOSE_REASONING)
    return f"answer = answer.rpartition({format_value(closing_tag)})[2]  # Marks in the reasoning do not count."


def _write_in_pixels(extents: list[Extent], default_index: int) -> str:
    """Return the function that converts the model's coordinates, after a list of their extents if those differ."""
    if len(set(extents)) == 1:
        x_extent, y_extent = extents[0]
        is_thousandths = x_extent == y_extent == COORDINATE_SCALE
        units = "thousandths" if is_thousandths else "the model's coordinates"
        return _IN_PIXELS_HELPER.format(index=default_index, units=units, x_extent=x_extent, y_extent=y_extent)
    helper = _IN_PIXELS_HELPER.format(
        index=default_index, units="the model's pixels", x_extent="sizes[index][0]", y_extent="sizes[index][1]"
    )
    sizes = [Code(f"({width}, {height})") for width, height in extents]
    return f"sizes = {format_value(sizes)}\n\n\n{helper}"


def _write_area(visual: Visual) -> Code:
    left, top, right, bottom = (round(edge, 2) for edge in visual.seen)
    padded_right, padded_bottom = visual.media.map_to_whole(*visual.layout.seen[2:])
    numbers = (left, top, right, bottom, padded_right - left, padded_bottom - top)
    return Code(f"({', '.join(f'{number:.10g}' for number in numbers)})")
