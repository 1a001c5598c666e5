"""What happens when the machine has an NVIDIA card that torch can't use."""

import pytest
import torch

from msa_core.errors import Unsupported
from msa_core.runtime.device import pick_device
from msa_server.launcher.defaults import default_model
from tests.support.cards import install_cuda_build, install_nvidia_smi

CPU = torch.device("cpu")

pytestmark = pytest.mark.skipif(torch.version.cuda is not None, reason="needs a CPU build of torch")


@pytest.fixture
def cuda_build(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")


def test_a_cpu_build_warns_once_of_a_card_that_it_leaves_idle(tmp_path, monkeypatch, caplog):
    install_nvidia_smi(tmp_path, monkeypatch, "NVIDIA L4, 580.65.06")
    assert default_model("auto") == default_model("cpu")
    assert pick_device("auto") == CPU
    [warning] = caplog.messages
    assert "NVIDIA L4" in warning and "built without CUDA" in warning
    with pytest.raises(Unsupported, match="Install a CUDA build"):
        pick_device("cuda")


@pytest.mark.parametrize("name", ["auto", "cuda:0"])
@pytest.mark.parametrize(("driver", "cause"), [("535.183.01", "too old.*driver 580"), ("580.65.06", "can't use")])
def test_a_cuda_build_refuses_a_card_that_it_cannot_use(name, driver, cause, cuda_build, tmp_path, monkeypatch):
    install_nvidia_smi(tmp_path, monkeypatch, f"NVIDIA H100, {driver}")
    with pytest.raises(Unsupported, match=f"{cause}.*--device cpu"):
        pick_device(name)
    assert pick_device("cpu") == CPU


def test_the_small_model_is_not_chosen_in_place_of_a_refusal(tmp_path, monkeypatch):
    install_nvidia_smi(tmp_path, monkeypatch, "NVIDIA H100, 535.183.01")
    install_cuda_build(tmp_path, monkeypatch)
    with pytest.raises(Unsupported, match=r"535\.183\.01, which is too old"):
        default_model("auto")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert default_model("auto") == default_model("cpu")


def test_a_machine_without_a_card_gets_the_cpu_and_no_warning(cuda_build, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert pick_device("auto") == CPU
    assert not caplog.messages


def test_a_broken_driver_is_quoted(cuda_build, tmp_path, monkeypatch, caplog):
    install_nvidia_smi(tmp_path, monkeypatch, "Failed to initialize NVML: Driver/library version mismatch", status=18)
    assert pick_device("auto") == CPU
    assert "version mismatch" in caplog.text


@pytest.mark.parametrize(
    ("capability", "built", "runs"),
    [
        ((8, 9), ["sm_80", "sm_90"], True),
        ((9, 0), ["sm_80", "sm_90a"], True),
        ((12, 0), ["sm_90", "compute_90"], True),
        ((10, 0), ["sm_80", "sm_90"], False),
        ((12, 0), ["sm_90", "sm_100"], False),
        ((7, 0), ["sm_75", "sm_120", "compute_120"], False),
    ],
)
def test_a_card_is_refused_if_torch_has_no_code_for_it(capability, built, runs, cuda_build, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: built)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "NVIDIA card")
    if runs:
        assert pick_device("auto") == torch.device("cuda:0")
    else:
        with pytest.raises(Unsupported, match=f"is sm_{capability[0]}{capability[1]}.*--device cpu"):
            pick_device("auto")
