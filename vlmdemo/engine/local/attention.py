"""One position's attention, averaged over heads and layers. It is a single row, so its memory is linear."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor


@contextmanager
def watching(language_model: Any) -> Iterator[list[Tensor]]:
    """Collects each layer's mean over its heads. The fast attention function keeps no weights, so it is set aside."""
    rows: list[Tensor] = []
    config, usual = language_model.config, language_model.config._attn_implementation

    def keep(module: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
        rows.append(output[1][0, :, -1].float().mean(0).cpu())

    hooks = [layer.self_attn.register_forward_hook(keep) for layer in language_model.layers]
    config._attn_implementation = "eager"
    try:
        yield rows
    finally:
        config._attn_implementation = usual
        for hook in hooks:
            hook.remove()
