"""Turns a batch's source into questions. The entry points are in `sources`.

A table goes through these steps, which `tables` drives:

1. `sheets` parses the file into rows, with the help of `decoding` for text, and `xlsx` and `coco` for those formats.
2. `roles` decides what each of the table's columns holds, from the user's choices and the names in `headings`.
3. `role_cells` gives each cell by its role, and `cell_values` converts it.
4. Each part of a question has its reader: `row_files` with `file_lookup`, `prompts`, `row_answers` with `choices` and
   `right_answers`, `true_places` and `true_spans`.

In this package, a "column" and a "cell" are those of the user's table, not those of the batch.
"""
