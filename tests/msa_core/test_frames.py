import pytest
import torch

from msa_core.errors import InvalidArgument
from msa_core.proto import node
from msa_core.runtime.tasks import stream_of
from msa_core.transport.frames import FrameReader
from msa_core.transport.tensors import pack, unpack

F32 = node.DATA_TYPE_FLOAT32


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
async def test_tensors_of_any_size_cross_in_small_messages(dtype):
    tensors = [torch.randn(shape).to(dtype) for shape in [(3, 2), (1500, 2000), (1,), (2**19,)]]
    tensors.append(tensors[1][:5, ::3].T)
    messages = pack(node.FetchResponse(numbers=[7]), tensors)
    assert max(message.ByteSize() for message in messages) < 2 << 20
    head, received = await unpack(stream_of(messages))
    assert head.numbers == [7]
    torch.testing.assert_close(received, tensors, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("frames", "cause"),
    [
        ([{"shape": [1], "data": b"1234"}], "dtype"),
        ([{"dtype": F32, "shape": [-1], "data": b"1234"}], "shape"),
        ([{"dtype": F32, "shape": [0]}], "shape"),
        ([{"dtype": F32, "shape": [1] * 9, "data": b"1234"}], "shape"),
        ([{"dtype": F32, "shape": [1], "data": b"12345"}], "more bytes"),
        ([{"dtype": F32, "shape": [2], "data": b"1234"}] * 2, "lacked 4 bytes"),
    ],
)
def test_a_malformed_frame_is_refused(frames, cause):
    with pytest.raises(InvalidArgument, match=cause):
        FrameReader().feed(node.TensorFrame(**frame) for frame in frames)


async def test_a_stream_cut_short_is_an_error():
    messages = pack(node.FetchResponse(), [torch.zeros(2**19)])
    for cut in (messages[:-1], []):
        with pytest.raises(InvalidArgument, match="ended"):
            await unpack(stream_of(cut))
