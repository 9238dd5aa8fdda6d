"""Our int4 method as a quantizer for transformers' `from_pretrained`.

Each weight is then quantized as it is read, so the model is never in memory at its full size.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from transformers.quantizers import HfQuantizer, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from vlmdemo.engine.local.linear.integer import GROUP_SIZE, Int4Linear, Int8Head, Int8Linear

_METHOD = "vlmdemo_int4"
_HEAD = "lm_head"
# Attention has a quarter of the weights, but would cause most of the error in 4 bits, so it gets 8.
INT8_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj")


class Int4Config(QuantizationConfigMixin):
    """The `quantization_config` that selects this quantizer. The modules at `skipped_paths` keep their precision."""

    def __init__(self, skipped_paths: Sequence[str] = ()) -> None:
        self.quant_method = _METHOD
        self.skipped_paths = list(skipped_paths)


@register_quantizer(_METHOD)
class _Quantizer(HfQuantizer):
    """transformers calls these methods as it loads a model, in the order in which they stand here."""

    is_trainable = False

    def is_serializable(self) -> bool:
        return False

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        """Choose the weights to quantize, and note the shape that each should have."""
        skipped_prefixes = tuple(f"{path}." for path in self.quantization_config.skipped_paths)
        self._shapes = {}
        for path, module in model.named_modules():
            is_skipped = f"{path}.".startswith(skipped_prefixes)
            if isinstance(module, nn.Linear) and Int4Linear.can_quantize(module) and not is_skipped:
                self._shapes[f"{path}.weight"] = module.weight.shape
        head = model.lm_head
        self._quantizes_head = head.in_features % GROUP_SIZE == 0 and head.bias is None
        if self._quantizes_head and f"{_HEAD}.weight" not in model.all_tied_weights_keys:
            self._shapes[f"{_HEAD}.weight"] = head.weight.shape
        self._new_layers: dict[str, nn.Module] = {}  # by their paths in the model

    def param_needs_quantization(self, model: Any, param_name: str, **options: Any) -> bool:
        return param_name in self._shapes

    def get_quantize_ops(self) -> "_Quantizer":
        """Return the object whose `convert` gets each chosen weight."""
        return self

    def convert(self, tensors: dict[str, Any], **options: Any) -> dict[str, Tensor]:
        """Build a quantized layer from each chosen weight, and return an empty weight for the model to hold.

        The layers are not swapped in yet, since their biases may still be unread.
        """
        converted = {}
        for name, value in tensors.items():
            weight = value[0] if isinstance(value, list) else value
            if name in self._shapes:
                if weight.shape != self._shapes[name]:
                    raise ValueError(f"{name} has the shape {list(weight.shape)}, not {list(self._shapes[name])}")
                path = name.removesuffix(".weight")
                self._new_layers[path] = _quantize_layer(path, weight)
                weight = weight.new_empty(0)
            converted[name] = weight
        return converted

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> Any:
        """Swap the quantized layers in."""
        if self._quantizes_head and _HEAD not in self._new_layers:
            # The head is tied to the embeddings. They keep their precision, and the head gets a quantized copy.
            self._new_layers[_HEAD] = Int8Head.from_weight(model.lm_head.weight.detach())
        while self._new_layers:
            path, layer = self._new_layers.popitem()
            layer.bias = model.get_submodule(path).bias
            model.set_submodule(path, layer)
        return model


def _quantize_layer(path: str, weight: Tensor) -> nn.Module:
    if path == _HEAD:
        return Int8Head.from_weight(weight)
    if path.endswith(INT8_PROJECTIONS):
        return Int8Linear.from_weight(weight)
    return Int4Linear.from_weight(weight)
