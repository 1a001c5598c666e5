import pytest
import torch

from msa_core.errors import InvalidArgument
from msa_core.sampling.decoding import Decoding, Row
from msa_core.sampling.params import Sampling
from msa_core.sampling.sampler import Sampled

PROBABILITIES = torch.tensor([0.1, 0.4, 0.05, 0.3, 0.15])


def sample(logits, settings, positions):
    rows = [Row(Decoding(sampling), position, []) for sampling, position in zip(settings, positions, strict=True)]
    return Sampled(logits, logits, rows, torch.arange(logits.shape[1])).wait().token_ids


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({"temperature": 1}, PROBABILITIES),
        ({"temperature": 0.5}, PROBABILITIES**2),
        ({"temperature": 1, "top_k": 2}, torch.tensor([0, 0.4, 0, 0.3, 0])),
        ({"temperature": 1, "top_p": 0.8}, torch.tensor([0, 0.4, 0, 0.3, 0.15])),
        ({"temperature": 1, "top_p": 1e-9}, torch.tensor([0, 1.0, 0, 0, 0])),
        ({"temperature": 1, "min_p": 0.3}, torch.tensor([0, 0.4, 0, 0.3, 0.15])),
        ({"temperature": 0.5, "min_p": 0.3}, torch.tensor([0, 0.16, 0, 0.09, 0])),
        ({"temperature": 1e-30}, torch.tensor([0, 1.0, 0, 0, 0])),
        ({"temperature": 0}, torch.tensor([0, 1.0, 0, 0, 0])),
    ],
)
def test_tokens_follow_the_distribution(settings, weights):
    draws = 20_000
    tokens = sample(PROBABILITIES.log().expand(draws, -1), [Sampling(**settings)] * draws, range(draws))
    shares = torch.bincount(torch.tensor(tokens), minlength=5) / draws
    torch.testing.assert_close(shares, weights / weights.sum(), atol=0.012, rtol=0)
    assert torch.equal(shares == 0, weights == 0)


def test_a_row_does_not_depend_on_its_neighbours():
    torch.manual_seed(0)
    logits = torch.randn(30, 200)
    settings = [Sampling(i % 3, 0.9, i, seed=i) for i in range(30)]
    alone = [sample(logits[i : i + 1], [settings[i]], [i])[0] for i in range(30)]
    assert sample(logits, settings, range(30)) == alone


@pytest.mark.parametrize(
    "settings",
    [{"temperature": -1}, {"temperature": float("nan")}, {"top_p": 0}, {"top_p": 1.5}, {"top_k": -1}, {"min_p": 2}],
)
def test_a_bad_setting_is_named(settings):
    with pytest.raises(InvalidArgument, match=next(iter(settings))):
        Sampling(**settings)
