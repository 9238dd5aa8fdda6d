"""A COCO annotation file as a table: a row for each picture and each category in it."""

from collections import defaultdict

from vlmdemo.core.errors import UserError
from vlmdemo.core.units import plural
from vlmdemo.evals.batches.reading.sheets import Row, Sheet


def is_coco(sheet: Sheet) -> bool:
    return {"images", "annotations", "categories"} <= set(sheet.headings)


def coco_sheet(sheet: Sheet) -> Sheet:
    content, boxes, crowds = sheet.rows[0].cells, defaultdict(list), 0
    try:
        files = {each["id"]: each["file_name"] for each in content["images"]}
        names = {each["id"]: each["name"] for each in content["categories"]}
        for each in content["annotations"]:
            x, y, width, height = map(float, each["bbox"])
            if each.get("iscrowd") in ("1", True) or min(width, height) <= 0:
                crowds += 1
            else:
                boxes[files[each["image_id"]], names[each["category_id"]]].append([x, y, x + width, y + height])
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"is not a COCO file of boxes: an entry lacks, or has a wrong, {error}.") from None
    notes = [*sheet.notes, "It is a COCO file: each picture is asked for each category that it has."]
    notes += [f"Left out as crowds, or as having no size: {plural(crowds, 'annotation')}."] if crowds else []
    if empty := len(set(files.values()) - {file for file, _ in boxes}):
        notes.append(f"Left out as having no annotation: {plural(empty, 'picture')}.")
    pairs = enumerate(sorted(boxes.items()), 1)
    rows = [Row(at, {"file_name": file, "category": name, "bbox": found}) for at, ((file, name), found) in pairs]
    return Sheet(["file_name", "category", "bbox"], rows, notes)
