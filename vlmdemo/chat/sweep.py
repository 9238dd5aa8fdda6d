"""One model over a range of budgets and precisions."""

from dataclasses import replace

from vlmdemo.chat.column import Column
from vlmdemo.engine.checkpoints import resolve
from vlmdemo.engine.checkpoints.registry import has_fixed_precision

MOST_SWEPT = 6
_BUDGETS = (64, 320, 1088, 2560, 5120)  # the first three are 1, 5 and 17 of SmolVLM's tiles
_PAGE = (1500, 2000)


def swept(column: Column) -> list[Column]:
    """The three lowest budgets that the model can keep to."""
    least = resolve(column.model).geometry.lay_out_image(_PAGE, 1).visual_tokens
    budgets = [budget for budget in _BUDGETS if budget >= least][:3] or [least]
    precisions = [False] if has_fixed_precision(column.model) else [False, True]
    return [replace(column, budget=budget, four_bit=four_bit) for budget in budgets for four_bit in precisions]
