"""The releases on offer, as data. Any other checkpoint of these families works too, by its own files."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from vlmdemo.families import idefics3, isaac, molmo2, qwen3_vl
from vlmdemo.families.family import Family
from vlmdemo.families.geometry import Geometry
from vlmdemo.families.shape import DecoderShape, TowerShape

FAMILIES: tuple[Family, ...] = (qwen3_vl.FAMILY, molmo2.FAMILY, idefics3.FAMILY, isaac.FAMILY)


class AutoBudget(NamedTuple):
    """Visual tokens for one image or video, for each class of device."""

    cpu: int
    mps: int
    cuda: int


@dataclass(frozen=True)
class Release:
    id: str
    family: Family
    geometry: Geometry
    tower: TowerShape
    decoder: DecoderShape
    millions: float  # of parameters
    auto: AutoBudget
    stored_bytes: int = 2  # for each parameter, in the download
    licence: str = "Apache-2.0"
    commercial: bool = True
    thinks: bool = False  # its chat template opens a reasoning block

    @property
    def parameters(self) -> int:
        return round(self.millions * 1e6)

    @property
    def download_bytes(self) -> int:
        return self.parameters * self.stored_bytes


_SIGLIP_BASE, _SIGLIP_LARGE, _SIGLIP_400M = (
    TowerShape(768, 3072, 12, 12),
    TowerShape(1024, 4096, 24, 16),
    TowerShape(1152, 4304, 27, 16),
)
_QWEN3_600M, _QWEN3_2B = DecoderShape(1024, 3072, 28, 16, 8), DecoderShape(2048, 6144, 28, 16, 8)
_QWEN3_4B, _QWEN3_8B = DecoderShape(2560, 9728, 36, 32, 8), DecoderShape(4096, 12288, 36, 32, 8)
_OLMO3_7B = DecoderShape(4096, 11008, 32, 32, 32, vocab=100_278, extra={"norm_after": True, "qk_norm_type": "olmo"})
_SMOLLM_135M, _SMOLLM_360M = (
    DecoderShape(576, 1536, 30, 9, 3, 64, 49_280),
    DecoderShape(960, 2560, 32, 15, 5, 64, 49_280),
)
_SMOLLM_2B = DecoderShape(2048, 8192, 24, 32, 32, 64, 49_280)


def _qwen3_vl(size: str, tower: TowerShape, decoder: DecoderShape, millions: float) -> list[Release]:
    geometry, auto = qwen3_vl.Qwen3VLGeometry(), AutoBudget(256, 1024, 2048)
    instruct = Release(f"Qwen/Qwen3-VL-{size}-Instruct", qwen3_vl.FAMILY, geometry, tower, decoder, millions, auto)
    return [instruct, replace(instruct, id=f"Qwen/Qwen3-VL-{size}-Thinking", thinks=True)]


def _molmo2(size: str, decoder: DecoderShape, millions: float, context: int = 36_864) -> Release:
    geometry, auto = molmo2.Molmo2Geometry(context=context), AutoBudget(392, 1316, 5184)
    return Release(f"allenai/Molmo2-{size}", molmo2.FAMILY, geometry, _SIGLIP_400M, decoder, millions, auto, 4)


def _smolvlm(name: str, decoder: DecoderShape, millions: float, stored_bytes: int, context: int = 8192) -> Release:
    frames = 64 if name.startswith("SmolVLM2") else 0
    geometry = idefics3.Idefics3Geometry(
        context=context, tile=512, longest_edge=2048, tile_tokens=64, max_frames=frames
    )
    tower, auto = _SIGLIP_BASE, AutoBudget(320, 2048, 2048)
    if decoder is _SMOLLM_2B:
        geometry = replace(geometry, tile=384, longest_edge=1536, tile_tokens=81)
        tower, auto = _SIGLIP_400M, AutoBudget(81, 1377, 2592)
    return Release(f"HuggingFaceTB/{name}", idefics3.FAMILY, geometry, tower, decoder, millions, auto, stored_bytes)


def _isaac(name: str, decoder: DecoderShape, millions: float) -> Release:
    geometry, auto = isaac.IsaacGeometry(), AutoBudget(256, 1024, 2048)
    release = Release(f"PerceptronAI/Isaac-{name}", isaac.FAMILY, geometry, _SIGLIP_400M, decoder, millions, auto, 4)
    return replace(release, licence="CC BY-NC 4.0", commercial=False)


RELEASES: tuple[Release, ...] = (
    *_qwen3_vl("2B", _SIGLIP_LARGE, replace(_QWEN3_2B, tied=True), 2127.5),
    *_qwen3_vl("4B", _SIGLIP_LARGE, replace(_QWEN3_4B, tied=True), 4437.8),
    *_qwen3_vl("8B", _SIGLIP_400M, _QWEN3_8B, 8767.1),
    *_qwen3_vl("32B", _SIGLIP_400M, DecoderShape(5120, 25600, 64, 64, 8), 33_357.4),
    *_qwen3_vl("30B-A3B", _SIGLIP_400M, DecoderShape(2048, 768, 48, 32, 4, experts=128), 31_070.8),
    *_qwen3_vl("235B-A22B", _SIGLIP_400M, DecoderShape(4096, 1536, 94, 64, 4, experts=128), 235_670.0),
    _molmo2("4B", _QWEN3_4B, 4850.9),
    _molmo2("8B", _QWEN3_8B, 8661.7),
    _molmo2("O-7B", _OLMO3_7B, 7760.8, context=65_536),
    _smolvlm("SmolVLM-256M-Instruct", _SMOLLM_135M, 256.5, 2),
    _smolvlm("SmolVLM-500M-Instruct", _SMOLLM_360M, 507.5, 2),
    _smolvlm("SmolVLM-Instruct", _SMOLLM_2B, 2246.8, 2, context=16_384),
    _smolvlm("SmolVLM2-256M-Video-Instruct", _SMOLLM_135M, 256.5, 4),
    _smolvlm("SmolVLM2-500M-Video-Instruct", _SMOLLM_360M, 507.5, 4),
    _smolvlm("SmolVLM2-2.2B-Instruct", _SMOLLM_2B, 2246.8, 4),
    Release(
        "HuggingFaceM4/Idefics3-8B-Llama3",
        idefics3.FAMILY,
        idefics3.Idefics3Geometry(),
        _SIGLIP_400M,
        DecoderShape(4096, 14336, 32, 32, 8, vocab=128_259),
        8462.1,
        AutoBudget(169, 845, 2873),
    ),
    _isaac("0.2-1B", _QWEN3_600M, 1268.4),
    _isaac("0.2-2B-Preview", _QWEN3_2B, 2567.3),
    _isaac("0.1", _QWEN3_2B, 2567.3),
)

# Best first: the default is the first that leaves half the device's memory free, or else the last.
_GPU_DEFAULTS = ("Qwen/Qwen3-VL-4B-Instruct", "Qwen/Qwen3-VL-2B-Instruct")
_CPU_DEFAULT = "HuggingFaceTB/SmolVLM-256M-Instruct"

ONE_OF_EACH_FAMILY = (_GPU_DEFAULTS[-1], "allenai/Molmo2-4B", _CPU_DEFAULT, "PerceptronAI/Isaac-0.2-1B")


def find_release(model_id: str) -> Release | None:
    return next((release for release in RELEASES if release.id.lower() == model_id.lower()), None)


def choose_rivals(default: str) -> tuple[str, ...]:
    """What a comparison starts with, best first."""
    return ("HuggingFaceTB/SmolVLM-500M-Instruct",) if default == _CPU_DEFAULT else ("allenai/Molmo2-4B", _CPU_DEFAULT)


def choose_model_for_device(device_kind: str, memory_bytes: int = 0) -> str:
    if device_kind == "cpu":
        return _CPU_DEFAULT
    roomy = {release.id for release in RELEASES if 2 * (2 * release.parameters) <= memory_bytes}
    return next((model for model in _GPU_DEFAULTS if model in roomy), _GPU_DEFAULTS[-1])
