"""Works out, from a result line, what the model saw and where its answer points."""

from vlmdemo.engine.checkpoints import Checkpoint
from vlmdemo.evals.batches.storage.results import Line
from vlmdemo.families.formats.table import make_grounding
from vlmdemo.families.layout import Visual
from vlmdemo.families.marks import GroundedAnswer
from vlmdemo.families.plan import plan
from vlmdemo.media import Media, cut_region, parse_region


def parse_line_marks(line: Line, visual: Visual, checkpoint: Checkpoint) -> GroundedAnswer:
    """Return the line's answer as prose and marks, read in the formats that the line names."""
    grounding = make_grounding(checkpoint.family, line.get("mark_format", ""), line.get("box_format"), line.get("task"))
    return grounding.parse(line["text"], [visual])


def rebuild_visual(line: Line, media: Media, checkpoint: Checkpoint) -> Visual:
    """Work out the layout in which the model got its input, since a line does not store that."""
    if was_answered_on_closer_region(line):
        closer = line["closer"]
        box = closer["regions"][closer["kept"]]
        budget = line["visual_tokens"]  # The line's `budget` is the first look's, but these tokens are the region's.
    else:
        box = line.get("region")  # Trimming may have made this narrower than the region that was asked about.
        # "released" is the budget that the model's own processor uses, which `plan` takes as None.
        budget = None if line["budget"] == "released" else line["budget"]
    seen = cut_region(media, parse_region(box, line.get("span")))
    (visual,) = plan(checkpoint.geometry, [seen], budget, line["pruning"])
    return visual


def was_answered_on_closer_region(line: Line) -> bool:
    """Tell whether a closer look replaced the first answer. Its `kept` is then the index of the winning region."""
    closer = line.get("closer")
    return closer["kept"] is not None if closer else False
