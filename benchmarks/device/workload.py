"""The model's shape and each part's sizes, for a GPU and for the stand-in."""

from dataclasses import dataclass

# The name of each figure, and its value.
Figures = dict[str, object]

BYTES_PER_NUMBER = 2
CHUNK_TOKENS = 64
TOP_K = 16


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int

    @property
    def router_layers(self) -> range:
        return range(self.layers // 2, self.layers)

    @property
    def layer_parameters(self) -> int:
        """Of all layers together, without routers and norms."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        return self.layers * self.hidden_size * (attention + 3 * self.mlp_size)

    @property
    def weight_bytes(self) -> int:
        """What a decode step reads."""
        return (self.layer_parameters + self.vocabulary * self.hidden_size) * BYTES_PER_NUMBER

    @property
    def kv_bytes_per_token(self) -> int:
        return self.layers * 2 * self.kv_heads * self.head_dim * BYTES_PER_NUMBER


MSA_4B = Shape(layers=36, hidden_size=2560, mlp_size=9728, heads=32, kv_heads=8, head_dim=128, vocabulary=151_936)
NARROW = Shape(layers=36, hidden_size=64, mlp_size=128, heads=4, kv_heads=2, head_dim=32, vocabulary=1024)


@dataclass(frozen=True)
class Workload:
    shape: Shape
    # None: as many as the device has room for.
    kv_tokens: int | None
    # The card's limits are measured on a buffer of so many bytes, and on square matrices of this side.
    buffer_bytes: int
    matrix_side: int
    stream_counts: tuple[int, ...]
    context_tokens: int
    decode_steps: int
    prompts: int
    prompt_tokens: int
    routing_tokens: int
    bank_tokens: int
    # How many timings a median is taken of.
    turns: int


ON_GPU = Workload(
    shape=MSA_4B,
    kv_tokens=None,
    buffer_bytes=2 << 30,
    matrix_side=8192,
    stream_counts=(1, 64),
    context_tokens=1000,
    decode_steps=256,
    prompts=32,
    prompt_tokens=2000,
    routing_tokens=100_000_000,
    bank_tokens=10_000_000,
    turns=5,
)
ON_STAND_IN = Workload(
    shape=NARROW,
    kv_tokens=4096,
    buffer_bytes=1 << 20,
    matrix_side=64,
    stream_counts=(1, 4),
    context_tokens=32,
    decode_steps=4,
    prompts=2,
    prompt_tokens=48,
    routing_tokens=20_000,
    bank_tokens=20_000,
    turns=1,
)
