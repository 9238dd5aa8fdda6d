"""int4 as one of transformers' quantizers, so that each tensor shrinks as it is read and the whole never exists."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from transformers.quantizers import HfQuantizer, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from vlmdemo.engine.local.linear.integer import GROUP, Int4Linear, Int8Head, Int8Linear

_METHOD, _HEAD = "vlmdemo_int4", "lm_head"
INT8_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj")  # a quarter of the weights, and most of 4-bit's error


class Int4Config(QuantizationConfigMixin):
    def __init__(self, kept_out: Sequence[str] = ()) -> None:
        self.quant_method, self.kept_out = _METHOD, list(kept_out)


@register_quantizer(_METHOD)
class _Quantizer(HfQuantizer):
    is_trainable = False

    def is_serializable(self) -> bool:
        return False

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        kept_out = tuple(f"{path}." for path in self.quantization_config.kept_out)
        self._shapes = {
            f"{path}.weight": module.weight.shape
            for path, module in model.named_modules()
            if isinstance(module, nn.Linear) and Int4Linear.takes(module) and not f"{path}.".startswith(kept_out)
        }
        head = model.lm_head
        self._shrinks_head = head.in_features % GROUP == 0 and head.bias is None
        if self._shrinks_head and f"{_HEAD}.weight" not in model.all_tied_weights_keys:
            self._shapes[f"{_HEAD}.weight"] = head.weight.shape
        self._shrunk: dict[str, nn.Module] = {}

    def param_needs_quantization(self, model: Any, param_name: str, **options: Any) -> bool:
        return param_name in self._shapes

    def get_quantize_ops(self) -> "_Quantizer":
        return self

    def convert(self, tensors: dict[str, Any], **options: Any) -> dict[str, Tensor]:
        """Leaves an empty weight in each layer; the layers are swapped once their biases are in too."""
        emptied = {}
        for name, value in tensors.items():
            weight, path = value[0] if isinstance(value, list) else value, name.removesuffix(".weight")
            if name in self._shapes:
                if weight.shape != self._shapes[name]:
                    raise ValueError(f"{name} has the shape {list(weight.shape)}, not {list(self._shapes[name])}")
                self._shrunk[path] = (
                    Int8Head if path == _HEAD else Int8Linear if path.endswith(INT8_PROJECTIONS) else Int4Linear
                ).of(weight)
                weight = weight.new_empty(0)
            emptied[name] = weight
        return emptied

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> Any:
        if self._shrinks_head and _HEAD not in self._shrunk:  # tied: the embeddings keep their precision
            self._shrunk[_HEAD] = Int8Head.of(model.lm_head.weight.detach())
        while self._shrunk:
            path, module = self._shrunk.popitem()
            module.bias = model.get_submodule(path).bias
            model.set_submodule(path, module)
        return model
