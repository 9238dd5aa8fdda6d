"""Linear layers for a vision tower on a CPU that multiply in bfloat16, and take and give float32.

A tower's speed is limited by arithmetic, which some processors do twice as fast in bfloat16. Attention, the norms and
the residual stream stay in float32, so this rounds less than running the model in bfloat16, as a GPU does.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from vlmdemo.engine.local.linear.onednn import is_amd

_MIN_WIDTH = 256  # With fewer inputs or outputs, converting them costs more than the product saves.


class Bfloat16Linear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        # These are not parameters, since transformers would then take bfloat16 for the whole tower's dtype.
        self._weight = linear.weight.detach().bfloat16()
        self._bias = None if linear.bias is None else linear.bias.detach().bfloat16()
        self.nbytes = self._weight.nbytes

    def forward(self, states: Tensor) -> Tensor:
        return nn.functional.linear(states.bfloat16(), self._weight, self._bias).float()


@cache
def is_faster() -> bool:
    """Return whether this processor multiplies matrices faster in bfloat16 than in float32.

    Intel's do so only with AMX: their AVX-512 instruction for bfloat16 has half the speed of float32.
    """
    if not hasattr(torch.cpu, "get_capabilities"):  # The oldest versions of torch that we support lack it.
        return False
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("amx_bf16") or (capabilities.get("avx512_bf16") and is_amd()))


def convert_tower(model: Any, language_model: nn.Module) -> None:
    """Replace the large float32 linear layers in the vision tower's transformer blocks.

    The blocks are the members of any list of modules outside the language model. The layers before and after them do
    too little of the work to be worth the rounding.
    """
    language_modules = set(language_model.modules())
    for module in list(model.modules()):
        if isinstance(module, nn.ModuleList) and module not in language_modules:
            _convert_blocks(module)


def _convert_blocks(blocks: nn.ModuleList) -> None:
    for path, layer in list(blocks.named_modules()):
        if type(layer) is not nn.Linear or layer.weight.dtype != torch.float32:
            continue
        if min(layer.in_features, layer.out_features) >= _MIN_WIDTH:
            blocks.set_submodule(path, Bfloat16Linear(layer))
