"""The dimensions of a network, in terms common to all families."""

from dataclasses import dataclass, field

from vlmdemo.families.files import Json


@dataclass(frozen=True)
class TowerShape:
    width: int
    mlp: int
    layers: int
    heads: int


@dataclass(frozen=True)
class DecoderShape:
    width: int
    mlp: int  # of one expert, where there are experts
    layers: int
    heads: int
    kv_heads: int
    head_dim: int = 128
    vocab: int = 151_936
    tied: bool = False
    experts: int = 0
    extra: Json = field(default_factory=dict, hash=False)  # further keys of the family's text config

    @property
    def linear_parameters(self) -> int:
        """What 4-bit shrinks. Experts are fused tensors, which it leaves alone."""
        attention = 2 * self.width * self.head_dim * (self.heads + self.kv_heads)
        return self.layers * (attention + (0 if self.experts else 3 * self.width * self.mlp))
