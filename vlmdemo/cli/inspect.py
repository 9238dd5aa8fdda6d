"""The `vlmdemo inspect` command: how models would tile files. It needs no weights, and never imports torch."""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from typing import Any

from vlmdemo.api.lines import make_layout_line, make_plan_line
from vlmdemo.chat.searches import PlannedDevice, lay_out_search
from vlmdemo.cli.output import Output
from vlmdemo.cli.saving import save_file, save_picture, save_tiles
from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.engine.checkpoints import Checkpoint, resolve
from vlmdemo.engine.gpu_probe import guess_device_kind
from vlmdemo.engine.moments.plan import find_clip, plan_search
from vlmdemo.engine.reading_budget import plan_for_task
from vlmdemo.families.catalog import ONE_OF_EACH_FAMILY
from vlmdemo.families.layout import Visual
from vlmdemo.families.request import Turn
from vlmdemo.media import Media, cut_region, open_media
from vlmdemo.views.detail import format_cost, render_detail_chart
from vlmdemo.views.summary import describe_layout

# A long list of frame times is shortened to its first and its last ones, with an ellipsis between them.
_FIRST_TIMES = 9
_LAST_TIMES = 2
_MAX_LISTED_TIMES = _FIRST_TIMES + 1 + _LAST_TIMES


def run(arguments: Namespace, settings: Settings) -> int:
    """Print the layout of each picture, page or clip in each model, and return the exit status."""
    output = Output(arguments.json)
    inspect_media = _inspect_search if arguments.task == "when" else _inspect_media
    device_kind = guess_device_kind(settings.device)
    checkpoints = []
    for model in settings.models or ONE_OF_EACH_FAMILY:
        try:
            checkpoints.append(resolve(model))
        except UserError as error:
            output.failure(error, model=model)
    for file in arguments.files:
        try:
            for whole_media in open_media(file, settings, arguments.pages):
                media = cut_region(whole_media, arguments.region)
                for record, text in inspect_media(media, checkpoints, arguments, device_kind):
                    output.result({"file": file} | record, text)
        except UserError as error:
            output.failure(error, file=file)
    return int(output.failed)


def _inspect_media(
    media: Media, checkpoints: Sequence[Checkpoint], arguments: Namespace, device_kind: str
) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield the input's result for each model, as a record and as text. With --out, save its pictures too."""
    saved_paths = {}
    if arguments.out:
        saved_paths["decoded"] = save_picture(media.load(), arguments.out, media.name)
    planned = [
        (checkpoint, *plan_for_task(checkpoint, media, arguments.options, arguments.task, device_kind))
        for checkpoint in checkpoints
    ]
    plans = [(checkpoint, visual) for checkpoint, visual, _ in planned]
    chart = render_detail_chart(plans) if arguments.out else ""
    if chart:
        saved_paths["chart"] = save_file(chart.encode(), arguments.out, ".svg", media.name, "detail")
    for checkpoint, visual, budget in planned:
        record = make_layout_line(visual, checkpoint, budget)
        if arguments.out:
            record["picture"] = save_tiles(visual, checkpoint.id, arguments.out)
        yield record | saved_paths, _format_layout(visual, checkpoint, record)


def _inspect_search(
    media: Media, checkpoints: Sequence[Checkpoint], arguments: Namespace, device_kind: str
) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield each model's plan for searching a clip, as `_inspect_media` yields a layout."""
    _, clip = find_clip([Turn.from_user(media=[media])])
    for checkpoint in checkpoints:
        plan = plan_search(clip, checkpoint, arguments.options, PlannedDevice(device_kind))
        visual = lay_out_search(clip, plan)
        record = make_plan_line(clip, plan, checkpoint, device_kind)
        if arguments.out:
            record["picture"] = save_tiles(visual, checkpoint.id, arguments.out)
        yield record, f"{_format_layout(visual, checkpoint, record)}  {plan.describe()}\n"


def _format_layout(visual: Visual, checkpoint: Checkpoint, record: dict[str, Any]) -> str:
    facts = describe_layout(visual)
    if visual.layout.frames:
        times = [f"{time:.1f}" for time in visual.layout.times]
        if len(times) > _MAX_LISTED_TIMES:
            times = [*times[:_FIRST_TIMES], "…", *times[-_LAST_TIMES:]]
        facts["Times"] = ", ".join(times) + " s"
    if "picture" in record:
        facts["Picture"] = record["picture"]
    lines = [f"{visual.media.name} in {checkpoint.id}: {format_cost(visual, 'visual token')}"]
    lines += [f"  {name:<9} {value}" for name, value in facts.items()]
    lines += [f"  {note}" for note in (*visual.notes, *record["warnings"])]
    return "\n".join(lines) + "\n"
