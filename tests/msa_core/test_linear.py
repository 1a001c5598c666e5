import pytest
import torch

from msa_core.model import linear


@pytest.mark.parametrize("onednn", sorted({False, linear._HAS_ONEDNN}))
@pytest.mark.parametrize("rows", [1, 8, 300])
def test_both_layouts_compute_the_same_product(onednn, rows, monkeypatch):
    monkeypatch.setattr(linear, "_HAS_ONEDNN", onednn)
    torch.manual_seed(0)
    weight, bias, x = torch.randn(50, 37), torch.randn(50), torch.randn(rows, 74)[:, :37]
    torch.testing.assert_close(linear.Linear(weight, bias)(x), x @ weight.T + bias, atol=1e-4, rtol=0)
