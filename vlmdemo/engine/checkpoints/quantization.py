"""The format of a checkpoint that is stored quantized, as its config states it."""

from typing import NamedTuple

from vlmdemo.families.files import SettingsFiles

_NAMES = {"awq": "AWQ", "gptq": "GPTQ", "mlx": "MLX", "hqq": "HQQ", "fp8": "FP8"}


class Quantization(NamedTuple):
    method: str
    precision: str | None = None  # what bitsandbytes' layers run in; FP8 is expanded to the device's dtype

    @property
    def name(self) -> str:
        return _NAMES.get(self.method, self.method)

    @property
    def runs_here(self) -> bool:
        return self.method in ("bitsandbytes", "fp8")


def stated_quantization(files: SettingsFiles) -> Quantization | None:
    if "quantization" in files.config:  # MLX's own key, beside which it may copy any other
        return Quantization("mlx")
    stated = files.config.get("quantization_config") or files.text.get("quantization_config")
    if not stated:
        return None
    if stated.get("load_in_4bit") or stated.get("_load_in_4bit"):
        return Quantization("bitsandbytes", f"4bit-{stated.get('bnb_4bit_quant_type', 'fp4')}")
    if stated.get("load_in_8bit") or stated.get("_load_in_8bit"):
        return Quantization("bitsandbytes", "8bit-bitsandbytes")
    return Quantization(str(stated.get("quant_method") or "a method that it does not name").lower())
