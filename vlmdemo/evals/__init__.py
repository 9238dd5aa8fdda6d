"""Measures and compares models.

`scoring/` scores one answer by rules. `batches/` runs many questions in several columns, and reports on them. `arena/`
ranks models by people's blind votes. `masking` hides the models' names wherever a person votes.
"""
