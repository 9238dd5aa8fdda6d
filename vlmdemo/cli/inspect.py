"""`vlmdemo inspect`: layouts without weights, and without importing torch."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from vlmdemo.api.lines import make_layout_line
from vlmdemo.cli.output import Output, save_file, save_picture
from vlmdemo.core.errors import UserError
from vlmdemo.core.settings import Settings
from vlmdemo.core.units import plural
from vlmdemo.engine.checkpoints import Checkpoint, resolve, short_name
from vlmdemo.engine.gpu_probe import guess_device_kind
from vlmdemo.families.catalog import ONE_OF_EACH_FAMILY
from vlmdemo.families.layout import Visual
from vlmdemo.media import cut_region, open_media
from vlmdemo.views.detail import render_detail_chart
from vlmdemo.views.sheet import paint_tiles_sheet
from vlmdemo.views.summary import describe_layout


def run(arguments: Namespace, settings: Settings) -> int:
    output, device_kind = Output(arguments.json), guess_device_kind(settings.device)
    checkpoints = []
    for model in settings.models or ONE_OF_EACH_FAMILY:
        try:
            checkpoints.append(resolve(model))
        except UserError as error:
            output.failure(error, model=model)
    for file in arguments.files:
        try:
            for whole in open_media(file, settings, arguments.pages):
                media = cut_region(whole, arguments.region)
                saved = {"decoded": save_picture(media.load(), arguments.out, media.name)} if arguments.out else {}
                seen = [(each, each.plan([media], arguments.options, device_kind)[0]) for each in checkpoints]
                if arguments.out and seen:
                    saved["chart"] = save_file(
                        render_detail_chart(seen).encode(), arguments.out, ".svg", media.name, "detail"
                    )
                for checkpoint, visual in seen:
                    budget = checkpoint.resolve_budget(arguments.budget, device_kind)
                    record, text = _inspect(visual, checkpoint, budget, arguments.out)
                    output.result({"file": file} | record | saved, text)
        except UserError as error:
            output.failure(error, file=file)
    return int(output.failed)


def save_tiles(visual: Visual, model: str, folder: Path, kept: bytes | None = None) -> str:
    return save_picture(
        paint_tiles_sheet(visual, short_name(model), kept), folder, visual.media.name, short_name(model)
    )


def _inspect(
    visual: Visual, checkpoint: Checkpoint, budget: int | None, out: Path | None
) -> tuple[dict[str, Any], str]:
    media, layout = visual.media, visual.layout
    record = make_layout_line(visual, checkpoint, budget)
    facts = describe_layout(visual)
    if layout.frames:
        times = [f"{time:.1f}" for time in layout.times]
        facts["Times"] = ", ".join(times if len(times) <= 12 else [*times[:9], "…", *times[-2:]]) + " s"
    if out:
        record["picture"] = facts["Picture"] = save_tiles(visual, checkpoint.id, out)
    lines = [f"{media.name} in {checkpoint.id}: {plural(visual.tokens, 'visual token')}"]
    lines += [f"  {name:<9} {value}" for name, value in facts.items()] + [
        f"  {note}" for note in (*visual.notes, *record["warnings"])
    ]
    return record, "\n".join(lines) + "\n"
