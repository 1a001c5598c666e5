import os
import platform

import pytest
import torch

from msa_core.errors import InvalidArgument, Unsupported
from msa_core.kernels.library import kernels, usable_builds
from msa_core.runtime.device import pick_precision
from msa_core.transport.staging import download, upload

CPU = torch.device("cpu")


@pytest.mark.skipif(not os.environ.get("CI") or platform.machine() != "x86_64", reason="they are optional")
def test_the_kernels_were_built():
    assert "avx2" in usable_builds()


def test_an_unknown_build_is_refused_by_name(monkeypatch):
    monkeypatch.setenv("MSA_KERNELS", "sse")
    with pytest.raises(InvalidArgument, match=r"MSA_KERNELS.*'sse'"):
        kernels.__wrapped__()


def test_weights_are_rounded_unasked_only_where_that_is_faster_and_no_dtype_is_named(build, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)
    assert pick_precision("auto", "auto", "bfloat16", CPU) == (torch.float32, bool(build))
    assert pick_precision("auto", "int8", "float32", CPU) == (torch.float32, True)
    for unrounded in (("auto", "auto", "float32"), ("float32", "auto", "bfloat16"), ("auto", "full", "bfloat16")):
        assert pick_precision(*unrounded, CPU) == (torch.float32, False)
    with pytest.raises(Unsupported, match="float32"):
        pick_precision("bfloat16", "int8", "bfloat16", CPU)
    with pytest.raises(InvalidArgument, match="'int4'"):
        pick_precision("auto", "int4", "bfloat16", CPU)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_staged_tensors_arrive_whole_and_in_order(device):
    parts = [torch.randn(rows, 2, 3) for rows in (4, 1, 900)]
    moved = upload(parts, torch.device(device))
    assert {part.device.type for part in moved} == {device}
    torch.testing.assert_close(download([moved[0], parts[1], moved[2]]), parts, atol=0, rtol=0)
