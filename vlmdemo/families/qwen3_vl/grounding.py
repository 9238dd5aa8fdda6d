"""Qwen3-VL's prompts for tasks. It answers with the JSON entries that `formats/json_entries.py` parses."""

from collections.abc import Sequence
from typing import ClassVar

from vlmdemo.families.formats.json_entries import EntryParser
from vlmdemo.families.formats.numeric import NumericGrounding
from vlmdemo.families.grounding import PLAIN_PROMPTS, has_clip
from vlmdemo.media import Media

# These are word for word as in Qwen's evaluation on ODinW (an object detection benchmark), and in its cookbooks on
# spatial and video understanding. The timed prompt for points is the cookbook's for boxes, with the field changed.
_BOXES_PROMPT = (
    "Locate every instance that belongs to the following categories: '{object}'. "
    "Report bbox coordinates in JSON format."
)
_POINTS_PROMPT = "Locate the {object} in this image. Output the point coordinates in JSON format."
_TIMED_PROMPT = (
    'Given the query "{object}", for each frame, detect and localize the visual content described by the given '
    "textual query in JSON format. If the visual content does not exist in a frame, skip that frame. Output Format: "
    '[{{"time": 1.0, %(mark)s, "label": ""}}, {{"time": 2.0, %(mark)s, "label": ""}}, ...].'
)
_TIMED_BOXES_PROMPT = _TIMED_PROMPT % {"mark": '"bbox_2d": [x_min, y_min, x_max, y_max]'}
_TIMED_POINTS_PROMPT = _TIMED_PROMPT % {"mark": '"point_2d": [x, y]'}
_VIDEO_PROMPTS = {"point": _TIMED_POINTS_PROMPT, "detect": _TIMED_BOXES_PROMPT, "count": PLAIN_PROMPTS["count"]}


class Qwen3VLGrounding(NumericGrounding):
    task_prompts: ClassVar = {
        "point": _POINTS_PROMPT,
        "detect": _BOXES_PROMPT,
        "count": _POINTS_PROMPT + " Then say how many there are.",
        "track": _TIMED_BOXES_PROMPT,
    }
    limitation = "it gives points and boxes only"
    entry_parser = EntryParser(box_keys=("bbox_2d",), point_keys=("point_2d",))

    def choose_task_prompt(self, task: str, media: Sequence[Media]) -> str:
        if has_clip(media) and task in _VIDEO_PROMPTS:
            return _VIDEO_PROMPTS[task]
        return super().choose_task_prompt(task, media)
