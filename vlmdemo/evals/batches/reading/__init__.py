"""Turns a batch's source into questions. The entry points are in `sources`.

A table goes through these steps, which `tables` drives:

1. `sheets` parses the file into rows, with the help of `decoding` for text, and `xlsx` and `coco` for those formats.
2. `roles` decides what each of the table's columns holds, from the user's choices and the names in `headings`.
3. `cell_values` converts each cell, and `file_lookup` finds the files that a row names. `prompts`, `choices`,
   `right_answers` and `true_places` each read one part of a question.

In this package, a "column" and a "cell" are those of the user's table, not those of the batch.
"""
