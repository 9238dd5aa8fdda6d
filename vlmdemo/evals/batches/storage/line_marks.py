"""Works out, from a result line, what the model saw and where its answer points."""

import re
from collections.abc import Sequence

from vlmdemo.chat.searches import PlannedDevice, lay_out_search
from vlmdemo.core.options import Options
from vlmdemo.engine.checkpoints import Checkpoint
from vlmdemo.engine.moments.plan import plan_search
from vlmdemo.evals.batches.storage.results import Line, is_conversion
from vlmdemo.families.formats.table import make_grounding
from vlmdemo.families.layout import Visual
from vlmdemo.families.marks import GroundedAnswer, Mark
from vlmdemo.families.plan import plan
from vlmdemo.media import Clip, Media, cut_region, parse_region

_COORDINATES = re.compile(r"\d\s*+,\s*+\d")  # Two numbers of a list: "120, 45"


def has_coordinates(text: str) -> bool:
    """Tell whether a text has numbers that may be meant as a box or a point."""
    return bool(_COORDINATES.search(text))


def parse_line_marks(line: Line, visuals: Sequence[Visual], checkpoint: Checkpoint) -> GroundedAnswer:
    """Return the line's answer as prose and marks, read in the formats that the line names."""
    if is_conversion(line):
        return GroundedAnswer([line["text"]], [Mark.from_record(record) for record in line["marks"]])
    grounding = make_grounding(checkpoint.family, line.get("mark_format", ""), line.get("box_format"), line.get("task"))
    return grounding.parse(line["text"], visuals)


def rebuild_visuals(line: Line, media: Sequence[Media], checkpoint: Checkpoint) -> list[Visual]:
    """Work out the layouts in which the model got its inputs, since a line does not store them."""
    if line.get("search") and isinstance(media[0], Clip):
        options = Options(budget=line["budget"], frames=line["search"]["frames"])
        search_plan = plan_search(media[0], checkpoint, options, PlannedDevice("cpu"))  # The device has no say now.
        return [lay_out_search(media[0], search_plan)]
    if len(media) == 1:
        return [_rebuild_stored_region(line, media[0], checkpoint)]
    if was_answered_on_closer_region(line):
        return [_rebuild_stored_region(line, media[line["closer"]["input"]], checkpoint)]
    trim = bool(line.get("trim"))
    return plan(checkpoint.geometry, media, _get_budget(line), line["pruning"], trim, line.get("frames"))


def _get_budget(line: Line) -> int | None:
    """Return the line's budget for `plan`, which takes None for what the model's own processor would do."""
    return None if line["budget"] == "released" else line["budget"]


def _rebuild_stored_region(line: Line, media: Media, checkpoint: Checkpoint) -> Visual:
    if was_answered_on_closer_region(line):
        closer = line["closer"]
        box = closer["regions"][closer["kept"]]
        budget = line["visual_tokens"]  # The line's `budget` is the first look's, but these tokens are the region's.
    else:
        box = line.get("region")  # Trimming may have made this narrower than the region that was asked about.
        budget = _get_budget(line)
    seen = cut_region(media, parse_region(box, line.get("span")))
    (visual,) = plan(checkpoint.geometry, [seen], budget, line["pruning"], frames=line.get("frames"))
    return visual


def was_answered_on_closer_region(line: Line) -> bool:
    """Tell whether a closer look replaced the first answer. Its `kept` is then the index of the winning region."""
    closer = line.get("closer")
    return closer["kept"] is not None if closer else False
