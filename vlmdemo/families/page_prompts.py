"""The prompt with which each model is asked to convert a page.

These follow the model and not its family, since most document models are fine-tunes with a prompt of their own.
Docling's is from its model card, Qwen3-VL's from Qwen's cookbook on document parsing, and DeepSeek-OCR's from
DeepSeek's example.
"""

import re
from collections.abc import Sequence

PLAIN_PAGE_PROMPT = (
    "Convert this page to Markdown. Transcribe all of its text exactly, in reading order. "
    "Write tables as HTML and formulas as LaTeX. Answer with the page's content only."
)

# The makers' prompts for these two are long. Ours ask for the same format, with the same labels.
_DOTS_PROMPT = (
    "Please output the layout information from the PDF image as JSON. Give each element, in reading order, its bbox "
    "as [x1, y1, x2, y2], its category and its text. The categories are Caption, Footnote, Formula, List-item, "
    "Page-footer, Page-header, Picture, Section-header, Table, Text and Title. Write a Table as HTML, a Formula as "
    "LaTeX and all else as Markdown. A Picture has no text. Keep the original text, and do not translate it."
)
_CHANDRA_PROMPT = (
    "OCR this image to HTML, arranged as layout blocks. Write one div for each block, in reading order. Its data-bbox "
    "is x0 y0 x1 y1, normalized 0-1000. Its data-label is one of Caption, Footnote, Equation-Block, List-Group, "
    "Page-Header, Page-Footer, Image, Section-Header, Table, Text, Complex-Block, Code-Block, Form, Table-Of-Contents "
    "and Figure. Put formulas in math tags as LaTeX, and give merged table cells their colspan and rowspan."
)
_QWEN3_VL_PROMPT = "qwenvl html"  # Unlike its Markdown format, this has a box for every block.

# By a pattern in a model's names or type. The first match counts, so a fine-tune comes before its base model.
_PROMPTS = {
    r"docling": "Convert this page to docling.",
    r"deepseek[-_]?ocr": "<|grounding|>Convert the document to markdown.",
    r"dots[-_.]?m?ocr": _DOTS_PROMPT,
    r"chandra": _CHANDRA_PROMPT,
    r"qwen[-_]?3[-_]?vl": _QWEN3_VL_PROMPT,
}


def choose_page_prompt(clues: Sequence[str]) -> str:
    """Return the prompt for a model, given its names and its model type."""
    for pattern, prompt in _PROMPTS.items():
        if any(re.search(pattern, clue.lower()) for clue in clues):
            return prompt
    return PLAIN_PAGE_PROMPT


def is_for_documents_only(page_prompt: str) -> bool:
    """Return whether the models with this page prompt were trained to convert pages, and not to chat."""
    return page_prompt not in (PLAIN_PAGE_PROMPT, _QWEN3_VL_PROMPT)
