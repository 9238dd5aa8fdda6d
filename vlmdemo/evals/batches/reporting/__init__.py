"""Sums up a batch's result lines for a reader.

`standings` computes each column's score and costs, and `verdict` says which column to use. `report` writes
`report.html`, whose top comes from `headline`, whose figures come from `summary` and whose table of answers comes from
`grid`. `document` and `redaction` serve an exported chat too.
"""
