import contextlib
import os
import platform
from pathlib import Path

import pytest
import torch

from msa_core.errors import InvalidArgument, Unsupported
from msa_core.kernels.library import kernels, usable_builds
from msa_core.runtime.device import pick_precision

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
    assert pick_precision("auto", "auto", "bfloat16", CPU) == (torch.float32, 8 if build else 0)
    assert pick_precision("auto", "int8", "float32", CPU) == (torch.float32, 8)
    for unrounded in (("auto", "auto", "float32"), ("float32", "auto", "bfloat16"), ("auto", "full", "bfloat16")):
        assert pick_precision(*unrounded, CPU) == (torch.float32, 0)
    with pytest.raises(Unsupported, match="float32"):
        pick_precision("bfloat16", "int8", "bfloat16", CPU)
    with pytest.raises(InvalidArgument, match="'int2'"):
        pick_precision("auto", "int2", "bfloat16", CPU)
    with contextlib.nullcontext() if build else pytest.raises(Unsupported, match="compiled CPU kernels"):
        assert pick_precision("auto", "int4", "bfloat16", CPU) == (torch.float32, 4)


@pytest.mark.skipif("libasan" not in os.environ.get("LD_PRELOAD", ""), reason="for `make test-asan`")
def test_under_the_sanitizer_every_build_checks_its_accesses():
    builds = usable_builds()
    assert builds and all(b"__asan_report_store" in Path(path).read_bytes() for path in builds.values())
