"""Turns a COCO annotation file into a table, with a row for each picture and each category that occurs in it."""

from collections import defaultdict
from typing import Any

from vlmdemo.core.errors import UserError
from vlmdemo.core.units import plural
from vlmdemo.evals.batches.reading.sheets import Row, Sheet

# The key under which a row has its picture's size, as the file states it. No table has such a heading.
STATED_SIZE = "\0size"


def is_coco(sheet: Sheet) -> bool:
    return {"images", "annotations", "categories"} <= set(sheet.headings)


def convert_coco(sheet: Sheet) -> Sheet:
    """Return a table of ground-truth boxes. A COCO file is a single JSON object, so `sheet` has it as its one row."""
    coco = sheet.rows[0].cells
    boxes_by_file_and_category = defaultdict(list)
    skipped_count = 0
    try:
        file_names = {image["id"]: image["file_name"] for image in coco["images"]}
        sizes = {image["file_name"]: _read_size(image) for image in coco["images"]}
        category_names = {category["id"]: category["name"] for category in coco["categories"]}
        for annotation in coco["annotations"]:
            x, y, width, height = map(float, annotation["bbox"])
            is_crowd = annotation.get("iscrowd") in ("1", True)  # A sheet keeps numbers as text.
            if is_crowd or min(width, height) <= 0:
                skipped_count += 1
                continue
            file = file_names[annotation["image_id"]]
            category = category_names[annotation["category_id"]]
            boxes_by_file_and_category[file, category].append([x, y, width, height])
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise UserError(f"is not a COCO file of boxes: an entry lacks, or has a wrong, {error}.") from None

    notes = [*sheet.notes, "It is a COCO file: each picture is asked for each category that it has."]
    if skipped_count:
        notes.append(f"Left out as crowds, or as having no size: {plural(skipped_count, 'annotation')}.")
    unannotated_files = set(file_names.values()) - {file for file, _ in boxes_by_file_and_category}
    if unannotated_files:
        notes.append(f"Left out as having no annotation: {plural(len(unannotated_files), 'picture')}.")

    rows: list[Row] = []
    for (file, category), boxes in sorted(boxes_by_file_and_category.items()):
        cells = {"file_name": file, "category": category, "bbox": boxes, STATED_SIZE: sizes[file]}
        rows.append(Row(number=len(rows) + 1, cells=cells))
    return sheet._replace(headings=["file_name", "category", "bbox"], rows=rows, notes=notes)


def _read_size(image: dict[str, Any]) -> tuple[int, int] | None:
    width, height = (int(float(image.get(side) or 0)) for side in ("width", "height"))
    return (width, height) if width > 0 and height > 0 else None
