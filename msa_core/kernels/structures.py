"""The kernels' structures, field for field."""

from ctypes import Structure, c_double, c_int64, c_void_p

# What a key's width is padded to.
WIDTH_MULTIPLE = 32
# A matrix has whole blocks of outputs, and whole groups of inputs.
BLOCK = GROUP = 32
# Of one group of one block, by the weights' bits.
GROUP_BYTES = {8: BLOCK * GROUP, 4: BLOCK * (2 + GROUP // 2)}


def _fields(kind: type, names: str) -> tuple[tuple[str, type], ...]:
    return tuple((name, kind) for name in names.split())


class Matrix(Structure):
    _fields_ = (*_fields(c_void_p, "codes scales bias"), *_fields(c_int64, "outputs inputs bits"))


class Keys(Structure):
    _fields_ = (*_fields(c_void_p, "codes scales"), *_fields(c_int64, "rows width"))


class Layer(Structure):
    _fields_ = (
        *_fields(Matrix, "qkv output gate_up down"),
        *_fields(c_void_p, "input_norm mlp_norm qk_norm"),
        *_fields(c_int64, "hidden heads kv_heads head_dim"),
        ("eps", c_double),
    )


class Pool(Structure):
    _fields_ = (("slots", c_void_p), *_fields(c_int64, "format blocks block_size kv_heads head_dim"))


class Batch(Structure):
    _fields_ = (
        *_fields(c_void_p, "slots query_starts table_rows token_starts token_lengths memory_lengths block_tables"),
        *_fields(c_int64, "runs table_width causal"),
    )


class Query(Structure):
    _fields_ = (*_fields(c_int64, "first last mean_of_tokens mean_of_chunks"), ("reach", c_double))
