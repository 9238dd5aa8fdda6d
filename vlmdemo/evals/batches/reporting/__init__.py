"""Sums up a batch's result lines for a reader.

`standings` computes each column's score and costs, and `verdict` says which column to use. `report` writes
`report.html`, whose upper part comes from `summary` and whose table of answers comes from `grid`.
"""
