import numpy
import pytest
import torch
from torch.testing import assert_close

from msa_core.transport.staging import Download, SideUpload, upload_arrays
from tests import stand_in

CUDA = torch.device("cuda")
ARRAYS = [
    numpy.arange(5, dtype=numpy.int32),
    numpy.empty((0, 3), numpy.int32),
    numpy.linspace(0, 1, 6, dtype=numpy.float32).reshape(2, 3).T,
]


@pytest.mark.gpu
def test_staged_tensors_arrive_whole_and_in_order():
    parts = [torch.randn(rows, 2, 3) for rows in (4, 1, 900)]
    moved = SideUpload(parts, CUDA).join()
    assert all(part.is_cuda for part in moved)
    doubled = Download([moved[0] * 2, parts[1] * 2, moved[2] * 2]).wait()
    assert_close(doubled, [part * 2 for part in parts], atol=0, rtol=0)


@pytest.mark.gpu
def test_arrays_of_any_shape_arrive_aligned_and_come_back():
    moved = upload_arrays(ARRAYS, CUDA)
    assert all(tensor.is_cuda and tensor.data_ptr() % 16 == 0 for tensor in moved)
    assert_close(Download(moved).wait(), [torch.tensor(array) for array in ARRAYS], atol=0, rtol=0)


@pytest.mark.stand_in
def test_many_tensors_go_up_in_one_copy_and_come_down_with_one_wait():
    with stand_in.counting() as going_up:
        parts = SideUpload([torch.ones(2, 3)], CUDA).join()
        arrays = upload_arrays(ARRAYS, CUDA)
    assert (going_up.uploads, going_up.waits) == (2, 0), str(going_up)
    with stand_in.counting() as coming_down:
        Download(parts * 5).wait()
        Download(arrays).wait()
    assert coming_down.waits == 2, str(coming_down)
