"""The named formats of models outside the four families, and the choice of one.

Answers store a format's name, so a name must keep its meaning.

The formats come from these sources:

- Qwen3.5 and later are taken to write as Qwen3-VL's cookbooks show.
- Qwen2.5-VL: Qwen's cookbook on spatial understanding, and https://github.com/QwenLM/Qwen3-VL/issues/866
- Qwen2-VL: https://arxiv.org/abs/2409.12191
- Gemini: https://ai.google.dev/gemini-api/docs/image-understanding
- Gemma 4: https://ai.google.dev/gemma/docs/capabilities/vision/image
- PaliGemma: https://github.com/google-research/big_vision/tree/main/big_vision/configs/proj/paligemma
  Its evaluator divides by 1,023, which differs from our 1,024 by 0.1%.
- InternVL: https://internvl.readthedocs.io/en/latest/get_started/chat_data_format.html#grounding-detection-data
- GLM-4.1V to 4.6V: https://github.com/zai-org/GLM-V#grounding
"""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar, NamedTuple

from vlmdemo.core.box_format import BoxFormat
from vlmdemo.families.family import Family
from vlmdemo.families.formats.numeric import AssumedGrounding, NumericGrounding
from vlmdemo.families.grounding import BuildMark, Extent, Grounding, ParsedAnswer
from vlmdemo.families.layout import Visual
from vlmdemo.families.marks import GroundedAnswer
from vlmdemo.families.qwen3_vl.grounding import Qwen3VLGrounding
from vlmdemo.families.qwen3_vl.layout import Qwen3VLGeometry

# Qwen2.5-VL's released processor resizes by the same rule as Qwen3-VL's, but with tokens of 28 × 28 pixels.
_QWEN25_GEOMETRY = Qwen3VLGeometry(patch=14, image_area=(4 * 28**2, 16_384 * 28**2))

# Four location tokens, any tokens of a mask, and a label. A semicolon stands between two objects.
_PALIGEMMA_OBJECT = re.compile(
    r"(?P<locations>(?:<loc\d{4}>){4})(?:<seg\d{3}>)*+(?P<label>[^;<\n]*+)(?P<more>;\s*+)?", re.ASCII
)
_PALIGEMMA_LOCATION = re.compile(r"<loc(\d{4})>", re.ASCII)
_PALIGEMMA_SCRIPT = r"""
for tokens in re.findall(r"(?:<loc\d{4}>){4}", answer):
    values = [int(number) for number in re.findall(r"\d+", tokens)]
"""


class _Qwen3Grounding(Qwen3VLGrounding):
    """Qwen3.5 and later models write as Qwen3-VL does."""

    # Count keeps its plain prompt, which is the one that a batch's stored answers from these models were given.
    task_prompts: ClassVar = {task: Qwen3VLGrounding.task_prompts[task] for task in ("point", "detect", "track")}


class _Qwen25Grounding(NumericGrounding):
    """Qwen2.5-VL writes the pixels of the picture as its processor has resized it."""

    task_prompts: ClassVar = {
        "detect": "Locate every {object} in the image, and output the bbox coordinates and labels in JSON format.",
        "point": "Locate every {object} in the image with points, and output their point_2d and label in JSON format.",
    }
    own_format = BoxFormat("xyxy", "resized pixels")

    def measure_extent(self, visual: Visual) -> Extent:
        layout = visual.layout
        if self.stated_format:
            return super().measure_extent(visual)
        if layout.basis == "measured":
            return layout.resized
        return _QWEN25_GEOMETRY.lay_out_image(layout.sent_size, budget=None).resized


class _GeminiGrounding(NumericGrounding):
    task_prompts: ClassVar = {
        "detect": (
            'Detect every {object} in the image. Answer with a JSON list whose entries have a "box_2d" and a "label". '
            "The box_2d should be [ymin, xmin, ymax, xmax] normalized to 0-1000."
        ),
        "point": (
            'Point to every {object} in the image. Answer with a JSON list whose entries have a "point" and a "label". '
            "The points are in [y, x] format normalized to 0-1000."
        ),
    }
    own_format = BoxFormat("yxyx", "1000")


class _Gemma3Grounding(_GeminiGrounding):
    """Google documents no boxes for Gemma 3. It is asked for those of its relatives."""

    is_documented = False


class _BoxOnlyGrounding(NumericGrounding):
    writes_bare_boxes = True
    writes_points = False


class _Qwen2Grounding(_BoxOnlyGrounding):
    task_prompts: ClassVar = dict.fromkeys(("detect", "point"), "Detect the bounding box of the {object}.")


class _InternVLGrounding(_BoxOnlyGrounding):
    # Its maker puts <ref> tags around the object. They are left out, since special tokens in a message stay text.
    task_prompts: ClassVar = dict.fromkeys(
        ("detect", "point"),
        "Please provide the bounding box coordinate of the region this sentence describes: {object}",
    )


class _GLMGrounding(_BoxOnlyGrounding):
    task_prompts: ClassVar = dict.fromkeys(
        ("detect", "point"), "Help me to locate {object} in the image and give me its bounding boxes."
    )


class _PaliGemmaGrounding(_BoxOnlyGrounding):
    """PaliGemma writes a box as four tokens, each of which names one of 1,024 positions."""

    task_prompts: ClassVar = dict.fromkeys(("detect", "point"), "detect {object}")
    own_format = BoxFormat("yxyx", "1024")
    is_correctable = False

    def find_marks(self, text: str, build_mark: BuildMark) -> ParsedAnswer:
        answer = GroundedAnswer()
        prose_start = 0
        used_count = 0
        for found in _PALIGEMMA_OBJECT.finditer(text):
            numbers = [int(number) for number in _PALIGEMMA_LOCATION.findall(found["locations"])]
            mark = build_mark(numbers, found["label"].strip(), None)
            if mark is None:
                continue
            answer.parts.append(text[prose_start : found.start()])
            answer.add_mention(mark.label, [mark])
            if found["more"]:
                answer.parts.append(", ")
            prose_start = found.end()
            used_count += len(numbers)
        answer.parts.append(text[prose_start:].removesuffix("<eos>"))  # Some servers pass its stop token on.
        unused_count = len(_PALIGEMMA_LOCATION.findall(text)) - used_count
        return ParsedAnswer(answer, left_out_count=math.ceil(unused_count / 4))

    def write_parser_script(self) -> str:
        return _PALIGEMMA_SCRIPT + self.write_printing_script()


class _Format(NamedTuple):
    grounding: type[NumericGrounding]
    pattern: str  # It is searched for in a model's type and in its names, in lower case.


# The first match counts, so a model that is built on another comes before that one.
FORMATS = {
    "paligemma": _Format(_PaliGemmaGrounding, r"pali-?gemma"),
    "internvl": _Format(_InternVLGrounding, r"intern-?vl"),
    "glm": _Format(_GLMGrounding, r"glm[-_]?\d[\d._p]{0,3}v"),
    "gemini": _Format(_GeminiGrounding, r"gemini|gemma[-_]?4(?!b)"),
    "gemma3": _Format(_Gemma3Grounding, r"gemma"),
    "qwen2.5": _Format(_Qwen25Grounding, r"qwen[-_]?2[-._p]?5[-_]?(vl|omni)"),
    "qwen2": _Format(_Qwen2Grounding, r"qwen[-_]?2[-_]?vl"),
    "qwen3": _Format(_Qwen3Grounding, r"qwen[-_]?[3-9](?!\d*b)"),
}
_ASSUMED = "assumed"


def choose_format(model_type: str | None, names: Sequence[str]) -> str:
    """Return the name of a model's format, by its type or else by the first of its names that tells."""
    for clue in (model_type or "", *names):
        for name, known_format in FORMATS.items():
            if re.search(known_format.pattern, clue.lower()):
                return name
    return _ASSUMED


def make_grounding(family: Family, format_name: str, box_format: str | None, task: str | None) -> Grounding:
    """Return the grounding of a named format, or else the family's, set up to read the answer to a task.

    A box format does not apply to a family with a markup of its own, whose tags fix what the numbers mean.
    """
    stated_format = BoxFormat.parse(box_format) if box_format else None
    if format_name in FORMATS:
        return FORMATS[format_name].grounding(stated_format, task)
    if isinstance(family.grounding, NumericGrounding):
        return replace(family.grounding, stated_format=stated_format, task=task)
    if stated_format and not family.grounding.can_do("point"):  # The user knows better, as of a fine-tune.
        return AssumedGrounding(stated_format, task)
    return family.grounding
