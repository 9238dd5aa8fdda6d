"""Turns a batch's source into questions. The entry points are in `sources`.

A table goes through these steps, which `tables` drives:

1. `sheets` parses the file into rows, with the help of `xlsx` and `coco` for those formats.
2. `headings` decides what each of the table's columns holds.
3. `cell_values` converts each cell, and `file_lookup` finds the file that a row names.

In this package, a "column" and a "cell" are those of the user's table, not those of the batch.
"""
