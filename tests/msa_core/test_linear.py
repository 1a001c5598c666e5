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
    product, expected = linear.RoundedLinear(build, Arena(), 8, weight, bias), x @ (codes * scales).T + bias
    whole = product(x)
    # Rounding an input to steps of this size adds noise of step / sqrt(12) for each unit of a row's length.
    step = x.abs().amax(1, keepdim=True) / (127 * 256)
    assert ((whole - expected).abs() <= 5 * step / 12**0.5 * weight.norm(dim=1) + 1e-6).all()
    assert all(torch.equal(product(x[-rows:]), whole[-rows:]) for rows in range(1, 14))
    x[3, 1] = torch.inf
    assert product(x).isfinite().all(1).tolist() == [row != 3 for row in range(200)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("columns", [slice(None), slice(21, 58)])
def test_the_kernel_rounds_to_int8_as_pytorch_does(build, dtype, columns):
    if not build:
        pytest.skip("PyTorch is the oracle")
    torch.manual_seed(0)
    weight = torch.randn(45, 75).to(dtype)
    weight[3] = 0
    expected = torch.mul(*round_rows(weight))[:, columns].T
    product = linear.RoundedLinear(build, Arena(), 8, weight, None, columns)
    torch.testing.assert_close(product(torch.eye(len(expected))), expected, atol=1e-6, rtol=1e-6)


def q4_0(weight):
    """Groups of 32 in sixteen even steps, of which the last is the group's largest weight."""
    groups = weight.unflatten(1, (-1, 32))
    step = groups.gather(2, groups.abs().argmax(2, keepdim=True)) / -8
    return ((groups / step).round().clamp(-8, 7) * step).flatten(1)


@pytest.mark.parametrize("kind", ["normal", "heavy tails", "one sign", "uneven columns"])
def test_int4_weights_are_nearer_than_plain_rounding_of_the_same_size(build, kind):
    if not build:
        pytest.skip("only the kernels have int4")
    torch.manual_seed(0)
    weight = torch.randn(70, 256)
    factors = {"heavy tails": weight**2, "one sign": weight.sign(), "uneven columns": torch.logspace(-1, 0, 256)}
    weight *= factors.get(kind, 1)
    read_back = linear.RoundedLinear(build, Arena(), 4, weight, None)(torch.eye(256)).T
    assert (read_back - weight).square().sum() < 0.8 * (q4_0(weight) - weight).square().sum()


@pytest.mark.parametrize(("inputs", "outputs"), [(37, 50), (576, 16)])
def test_the_int4_kernel_multiplies_its_weights_alike_in_any_batch(build, inputs, outputs):
    if not build:
        pytest.skip("only the kernels have int4")
    torch.manual_seed(0)
    weight, bias, x = torch.randn(outputs, inputs), torch.randn(outputs), torch.randn(100, inputs)
    weight[0], weight[1], x[0], x[1] = 1, 0, 1, 0
    product = linear.RoundedLinear(build, Arena(), 4, weight, bias)
    read_back, whole = product(torch.eye(inputs)) - bias, product(x)
    torch.testing.assert_close(read_back, weight.T, atol=0.5, rtol=0)
    torch.testing.assert_close(whole, x @ read_back + bias, atol=5e-3, rtol=0)
    assert all(torch.equal(product(x[-rows:]), whole[-rows:]) for rows in range(1, 14))
