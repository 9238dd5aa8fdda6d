"""The families, and the releases of them that are on offer.

A *release* is a checkpoint that a family's maker published. Its row holds enough to show its tiles, its size and its
memory before anything is downloaded. Any other checkpoint of these families works too, going by its own files.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from vlmdemo.families import idefics3, isaac, molmo2, qwen3_vl
from vlmdemo.families.family import Family
from vlmdemo.families.geometry import Geometry
from vlmdemo.families.shape import DecoderShape, TowerShape

FAMILIES: tuple[Family, ...] = (qwen3_vl.FAMILY, molmo2.FAMILY, idefics3.FAMILY, isaac.FAMILY)

DOCUMENT_MODEL = "ibm-granite/granite-docling-258M"  # The smallest release that gives the layout of a page.

# The bytes that one parameter takes.
_BFLOAT16_BYTES = 2
_FLOAT32_BYTES = 4


class AutoBudget(NamedTuple):
    """What the budget "auto" stands for on each kind of device, in visual tokens for one image or video.

    A slower device gets fewer. Where a family's layouts grow by whole crops or frames, the values follow those steps.
    """

    cpu: int
    mps: int
    cuda: int


@dataclass(frozen=True, kw_only=True)
class Release:
    """One row of the catalog."""

    id: str  # Its id on the Hugging Face hub.
    family: Family
    geometry: Geometry
    tower: TowerShape
    decoder: DecoderShape
    million_parameters: float
    auto: AutoBudget
    bytes_per_parameter: int = _BFLOAT16_BYTES  # As the download stores it.
    licence: str = "Apache-2.0"
    commercial: bool = True  # Whether the licence allows commercial use.
    thinks: bool = False  # Whether its chat template opens a reasoning block.

    @property
    def parameters(self) -> int:
        return round(self.million_parameters * 1e6)

    @property
    def download_bytes(self) -> int:
        return self.parameters * self.bytes_per_parameter


_SIGLIP_BASE = TowerShape(width=768, mlp=3072, layers=12, heads=12)
_SIGLIP_LARGE = TowerShape(width=1024, mlp=4096, layers=24, heads=16)
_SIGLIP_400M = TowerShape(width=1152, mlp=4304, layers=27, heads=16)

_QWEN3_600M = DecoderShape(width=1024, mlp=3072, layers=28, heads=16, kv_heads=8)
_QWEN3_2B = DecoderShape(width=2048, mlp=6144, layers=28, heads=16, kv_heads=8)
_QWEN3_4B = DecoderShape(width=2560, mlp=9728, layers=36, heads=32, kv_heads=8)
_QWEN3_8B = DecoderShape(width=4096, mlp=12288, layers=36, heads=32, kv_heads=8)
_QWEN3_32B = DecoderShape(width=5120, mlp=25600, layers=64, heads=64, kv_heads=8)
_QWEN3_30B_MOE = DecoderShape(width=2048, mlp=768, layers=48, heads=32, kv_heads=4, experts=128)
_QWEN3_235B_MOE = DecoderShape(width=4096, mlp=1536, layers=94, heads=64, kv_heads=4, experts=128)
_OLMO3_7B = DecoderShape(
    width=4096,
    mlp=11008,
    layers=32,
    heads=32,
    kv_heads=32,
    vocab=100_278,
    extra={"norm_after": True, "qk_norm_type": "olmo"},
)
_SMOLLM_135M = DecoderShape(width=576, mlp=1536, layers=30, heads=9, kv_heads=3, head_dim=64, vocab=49_280)
_SMOLLM_360M = DecoderShape(width=960, mlp=2560, layers=32, heads=15, kv_heads=5, head_dim=64, vocab=49_280)
_SMOLLM_2B = DecoderShape(width=2048, mlp=8192, layers=24, heads=32, kv_heads=32, head_dim=64, vocab=49_280)
_GRANITE_165M = replace(_SMOLLM_135M, vocab=100_352, tied=True)
_LLAMA3_8B = DecoderShape(width=4096, mlp=14336, layers=32, heads=32, kv_heads=8, vocab=128_259)


def _build_qwen3_vl(size: str, tower: TowerShape, decoder: DecoderShape, million_parameters: float) -> list[Release]:
    """Return the Instruct release and the Thinking release of one size."""
    instruct = Release(
        id=f"Qwen/Qwen3-VL-{size}-Instruct",
        family=qwen3_vl.FAMILY,
        geometry=qwen3_vl.Qwen3VLGeometry(),
        tower=tower,
        decoder=decoder,
        million_parameters=million_parameters,
        auto=AutoBudget(cpu=256, mps=1024, cuda=2048),
    )
    thinking = replace(instruct, id=f"Qwen/Qwen3-VL-{size}-Thinking", thinks=True)
    return [instruct, thinking]


def _build_molmo2(size: str, decoder: DecoderShape, million_parameters: float, context: int = 36_864) -> Release:
    return Release(
        id=f"allenai/Molmo2-{size}",
        family=molmo2.FAMILY,
        geometry=molmo2.Molmo2Geometry(context=context),
        tower=_SIGLIP_400M,
        decoder=decoder,
        million_parameters=million_parameters,
        # A global view and one crop; the most that any picture takes; 64 frames of 81 tokens.
        auto=AutoBudget(cpu=392, mps=1316, cuda=5184),
        bytes_per_parameter=_FLOAT32_BYTES,
    )


def _build_smolvlm(name: str, decoder: DecoderShape, million_parameters: float, context: int = 8192) -> Release:
    # The budgets are in whole tiles: 5 are 2 × 2 and the global view, 17 are 4 × 4 and that view, and 32 are for video.
    if decoder is _SMOLLM_2B:  # The largest size has a larger tower, which takes smaller tiles.
        geometry = idefics3.Idefics3Geometry(context=context, tile=384, longest_edge=1536, tile_tokens=81)
        tower = _SIGLIP_400M
        auto = AutoBudget(cpu=81, mps=17 * 81, cuda=32 * 81)
    else:
        geometry = idefics3.Idefics3Geometry(context=context, tile=512, longest_edge=2048, tile_tokens=64)
        tower = _SIGLIP_BASE
        auto = AutoBudget(cpu=5 * 64, mps=32 * 64, cuda=32 * 64)
    return Release(
        id=f"HuggingFaceTB/{name}",
        family=idefics3.FAMILY,
        geometry=geometry,
        tower=tower,
        decoder=decoder,
        million_parameters=million_parameters,
        auto=auto,
    )


def _build_smolvlm2(name: str, decoder: DecoderShape, million_parameters: float) -> Release:
    """Return a release like SmolVLM's, but with a video input, and stored in float32."""
    release = _build_smolvlm(name, decoder, million_parameters)
    assert isinstance(release.geometry, idefics3.Idefics3Geometry)
    return replace(release, geometry=replace(release.geometry, max_frames=64), bytes_per_parameter=_FLOAT32_BYTES)


def _build_isaac(version: str, decoder: DecoderShape, million_parameters: float) -> Release:
    return Release(
        id=f"PerceptronAI/Isaac-{version}",
        family=isaac.FAMILY,
        geometry=isaac.IsaacGeometry(),
        tower=_SIGLIP_400M,
        decoder=decoder,
        million_parameters=million_parameters,
        auto=AutoBudget(cpu=256, mps=1024, cuda=2048),
        bytes_per_parameter=_FLOAT32_BYTES,
        licence="CC BY-NC 4.0",
        commercial=False,
    )


RELEASES: tuple[Release, ...] = (
    *_build_qwen3_vl("2B", _SIGLIP_LARGE, replace(_QWEN3_2B, tied=True), 2127.5),
    *_build_qwen3_vl("4B", _SIGLIP_LARGE, replace(_QWEN3_4B, tied=True), 4437.8),
    *_build_qwen3_vl("8B", _SIGLIP_400M, _QWEN3_8B, 8767.1),
    *_build_qwen3_vl("32B", _SIGLIP_400M, _QWEN3_32B, 33_357.4),
    *_build_qwen3_vl("30B-A3B", _SIGLIP_400M, _QWEN3_30B_MOE, 31_070.8),
    *_build_qwen3_vl("235B-A22B", _SIGLIP_400M, _QWEN3_235B_MOE, 235_670.0),
    _build_molmo2("4B", _QWEN3_4B, 4850.9),
    _build_molmo2("8B", _QWEN3_8B, 8661.7),
    _build_molmo2("O-7B", _OLMO3_7B, 7760.8, context=65_536),
    _build_smolvlm("SmolVLM-256M-Instruct", _SMOLLM_135M, 256.5),
    _build_smolvlm("SmolVLM-500M-Instruct", _SMOLLM_360M, 507.5),
    _build_smolvlm("SmolVLM-Instruct", _SMOLLM_2B, 2246.8, context=16_384),
    _build_smolvlm2("SmolVLM2-256M-Video-Instruct", _SMOLLM_135M, 256.5),
    _build_smolvlm2("SmolVLM2-500M-Video-Instruct", _SMOLLM_360M, 507.5),
    _build_smolvlm2("SmolVLM2-2.2B-Instruct", _SMOLLM_2B, 2246.8),
    Release(
        id="HuggingFaceM4/Idefics3-8B-Llama3",
        family=idefics3.FAMILY,
        geometry=idefics3.Idefics3Geometry(),
        tower=_SIGLIP_400M,
        decoder=_LLAMA3_8B,
        million_parameters=8462.1,
        auto=AutoBudget(cpu=169, mps=5 * 169, cuda=17 * 169),  # In whole tiles, as for SmolVLM.
    ),
    replace(_build_smolvlm("granite-docling-258M", _GRANITE_165M, 257.5), id=DOCUMENT_MODEL),
    _build_isaac("0.2-1B", _QWEN3_600M, 1268.4),
    _build_isaac("0.2-2B-Preview", _QWEN3_2B, 2567.3),
    _build_isaac("0.1", _QWEN3_2B, 2567.3),
)

_CPU_DEFAULT = "HuggingFaceTB/SmolVLM-256M-Instruct"
_SMALL_GPU_DEFAULT = "Qwen/Qwen3-VL-2B-Instruct"
_LARGE_GPU_DEFAULT = "Qwen/Qwen3-VL-4B-Instruct"

# The smallest release of each family, in the order of `FAMILIES`.
ONE_OF_EACH_FAMILY = (_SMALL_GPU_DEFAULT, "allenai/Molmo2-4B", _CPU_DEFAULT, "PerceptronAI/Isaac-0.2-1B")


def find_release(model_id: str) -> Release | None:
    """Return the release with this hub id, in any letter case, or None if the catalog lacks it."""
    for release in RELEASES:
        if release.id.lower() == model_id.lower():
            return release
    return None


def choose_model_for_device(device_kind: str, memory_bytes: int = 0) -> str:
    """Return the id of the default model. A GPU gets the larger one if that leaves half of its memory free."""
    if device_kind == "cpu":
        return _CPU_DEFAULT
    large_release = find_release(_LARGE_GPU_DEFAULT)
    assert large_release is not None
    weights_bytes = large_release.parameters * _BFLOAT16_BYTES
    return _LARGE_GPU_DEFAULT if 2 * weights_bytes <= memory_bytes else _SMALL_GPU_DEFAULT


def choose_rivals(default_model: str) -> tuple[str, ...]:
    """Return the ids of the models that the Compare tab may preselect beside the default one, best first."""
    if default_model == _CPU_DEFAULT:
        return ("HuggingFaceTB/SmolVLM-500M-Instruct",)
    return ("allenai/Molmo2-4B", _CPU_DEFAULT)
