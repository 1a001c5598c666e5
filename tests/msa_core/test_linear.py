import pytest
import torch

from msa_core.kernels.quantization import round_rows
from msa_core.layers import linear
from msa_core.runtime.pages import Arena


@pytest.mark.parametrize(("outputs", "is_large"), [(50, False), (3600, True)])
@pytest.mark.parametrize("rows", [1, 8, 300])
def test_both_layouts_compute_the_same_product(outputs, is_large, rows):
    torch.manual_seed(0)
    weight, bias, x = torch.randn(outputs, 37), torch.randn(outputs), torch.randn(rows, 74)[:, :37]
    product = linear.FloatLinear(weight, bias)
    assert product._packed == (is_large and linear._HAS_ONEDNN)
    torch.testing.assert_close(product(x), x @ weight.T + bias, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("inputs", "outputs"), [(37, 50), (576, 16), (9728, 3)])
def test_the_int8_kernel_multiplies_the_rounded_weights(build, inputs, outputs):
    if not build:
        pytest.skip("PyTorch is the oracle")
    torch.manual_seed(0)
    weight, bias, x = torch.randn(outputs, inputs), torch.randn(outputs), torch.randn(200, inputs)
    weight[0], x[0], x[1], x[2, 5] = 1, 1, 0, 3000  # The largest sum, no signal, and an outlier.
    codes, scales = round_rows(weight)
    product, expected = linear.Int8Linear(build, Arena(), codes, scales, bias), x @ (codes * scales).T + bias
    whole = product(x)
    # Rounding an input to steps of this size adds noise of step / sqrt(12) for each unit of a row's length.
    step = x.abs().amax(1, keepdim=True) / min(32767, 2**31 / (127 * inputs / 8))
    assert ((whole - expected).abs() <= 5 * step / 12**0.5 * weight.norm(dim=1) + 1e-6).all()
    assert all(torch.equal(product(x[-rows:]), whole[-rows:]) for rows in range(1, 14))
    x[3, 1] = torch.inf
    assert product(x).isfinite().all(1).tolist() == [row != 3 for row in range(200)]
