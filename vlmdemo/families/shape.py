"""The dimensions of a model's two halves, in terms that are common to all families."""

from dataclasses import dataclass, field

from vlmdemo.families.files import Json


@dataclass(frozen=True)
class TowerShape:
    """The dimensions of a vision tower, which is the transformer that encodes pictures."""

    width: int  # The hidden size.
    mlp: int  # The intermediate size of each layer's MLP.
    layers: int
    heads: int


@dataclass(frozen=True)
class DecoderShape:
    """The dimensions of a language model."""

    width: int  # The hidden size.
    mlp: int  # The intermediate size of each layer's MLP, or of one expert in a mixture of experts.
    layers: int
    heads: int
    kv_heads: int
    head_dim: int = 128
    vocab: int = 151_936
    tied: bool = False  # Whether the output head shares the weights of the input embedding.
    experts: int = 0
    extra: Json = field(default_factory=dict, hash=False)  # Further keys for the family's text config.

    @property
    def linear_parameters(self) -> int:
        """The number of parameters that 4-bit shrinks, which are those of the decoder's linear layers."""
        query_and_output = 2 * self.width * self.head_dim * self.heads
        key_and_value = 2 * self.width * self.head_dim * self.kv_heads
        # Experts are fused tensors and not linear layers, so 4-bit leaves them alone.
        gate_up_and_down = 0 if self.experts else 3 * self.width * self.mlp
        return self.layers * (query_and_output + key_and_value + gate_up_and_down)
