import pytest

from benchmarks.device.__main__ import run
from benchmarks.device.limits import shares
from benchmarks.device.parts import PartFailed, run_part
from benchmarks.device.workload import ON_GPU


def test_the_limits_of_an_h100_are_those_worked_out_by_hand():
    card = {"bandwidth_gb_per_second": 3000.0, "bfloat16_tflop_per_second": 800.0}
    halves = {
        "decode_1_tokens_per_second": 183.0,  # 8.04 GB of weights and 0.15 GB of KV take 2.73 ms.
        "decode_64_tokens_per_second": 5500.0,
        "prefill_tokens_per_second": 55_000.0,
        "routing_gb_per_second": 1500.0,
    }
    assert list(shares(card | halves, ON_GPU).values()) == pytest.approx([0.5] * 4, rel=0.01)
    without_card = halves | {"transformers_tokens_per_second": 36.6}
    assert shares(without_card, ON_GPU) == pytest.approx({"decode_1_times_transformers": 5})


def test_a_part_that_takes_too_long_is_ended():
    with pytest.raises(PartFailed, match="longer than"):
        run_part("card", on_stand_in=True, seconds=0.01)


@pytest.mark.stand_in
def test_it_goes_on_after_a_part_fails_and_prints_no_speed_from_the_stand_in():
    figures = run(["missing", "card", "routing_counts"], on_stand_in=True)
    assert list(figures["errors"]) == ["missing"]
    assert set(figures) == {"stand_in", "note", "routing_waits", "part_seconds", "errors"}
