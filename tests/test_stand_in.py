"""The stand-in device catches what a GPU would punish, and counts what would slow one."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

from tests import stand_in

pytestmark = pytest.mark.stand_in


@torch.library.custom_op("msa::stand_in_test_scale", mutates_args=["total"], device_types="cpu")
def scale(x: torch.Tensor, factor: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
    total += x.sum().item()
    return x * factor


@pytest.fixture(params=[False, True], ids=["grad-mode", "inference-mode"], autouse=True)
def mode(request):
    with torch.inference_mode(request.param):
        yield


@pytest.fixture
def x(mode):
    return torch.arange(4.0, device="cuda")


def captured(function, **options):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, **options):
        output = function()
    return graph, output


@pytest.mark.parametrize(
    "misplace",
    [
        lambda x: x + torch.ones(4),
        lambda x: x + torch.ones(4, device="cuda:1"),
        lambda x: torch.cat([x, torch.ones(1)]),
        lambda x: torch.ones(4)[x.long()],
        lambda x: x.index_select(0, torch.tensor([1])),
        lambda x: torch.tensor(1.0).add_(x[0]),
        lambda x: torch.nn.functional.linear(x, torch.ones(2, 4)),
        lambda x: scale(x, torch.tensor(2.0), x),
    ],
)
def test_a_misplaced_tensor_is_refused(x, misplace):
    with pytest.raises(RuntimeError, match="same device"):
        misplace(x)


def test_what_only_a_cpu_can_do_is_refused(x):
    with pytest.raises(TypeError, match="numpy"):
        x.numpy()
    with pytest.raises(NotImplementedError, match="int64"):
        x.long()[None] @ x.long()[:, None]
    with pytest.raises(RuntimeError, match="generator"):
        x.exponential_(generator=torch.Generator())
    with pytest.raises(torch.AcceleratorError, match="ordinal"):
        x.to("cuda:2")


def test_a_devices_generator_repeats_its_draws():
    draws = [torch.rand(3, device="cuda", generator=torch.Generator("cuda").manual_seed(seed)) for seed in (1, 1, 2)]
    assert draws[0].tolist() == draws[1].tolist() != draws[2].tolist()


@pytest.mark.parametrize(
    ("action", "waits", "uploads"),
    [
        (lambda x: (x * torch.tensor(2.0)).softmax(0).topk(2), 0, 0),
        (lambda x: x.to("cuda").to("cuda:1").half(), 0, 0),
        (lambda x: x[0].item(), 1, 0),
        (lambda x: x.tolist(), 1, 0),
        (lambda x: bool(x[0]), 1, 0),
        (lambda x: x.cpu(), 1, 0),
        (lambda x: x.to("cpu", non_blocking=True), 0, 0),
        (lambda x: torch.empty(4).copy_(x, non_blocking=True), 1, 0),
        (lambda x: torch.tensor([1, 2], device="cuda"), 1, 1),
        (lambda x: torch.ones(4).cuda(), 1, 1),
        (lambda x: torch.ones(4).to("cuda", non_blocking=True), 1, 1),
        (lambda x: torch.ones(4).pin_memory().to("cuda", non_blocking=True), 0, 1),
        (lambda x: x[torch.tensor([1, 2])], 1, 1),
        (lambda x: x[[1, 2]], 1, 1),
        (lambda x: x[x.long()], 0, 0),
        (lambda x: x[x > 1], 1, 0),
        (lambda x: x.__setitem__(x > 1, 0.0), 0, 0),
        (lambda x: x.__setitem__(x.long(), 0.0), 1, 1),
        (lambda x: torch.where(x > 1), 1, 0),
        (lambda x: x.unique(), 1, 0),
        (lambda x: x.long().bincount(), 1, 0),
        (lambda x: x.repeat_interleave(x.long()), 1, 0),
        (lambda x: x.repeat_interleave(x.long(), output_size=6), 0, 0),
        (lambda x: x.repeat_interleave(2), 0, 0),
        (lambda x: scale(x, x, x.clone()), 0, 0),
        (lambda x: torch.cuda.synchronize(), 1, 0),
        (lambda x: torch.cuda.current_stream().synchronize(), 1, 0),
        (lambda x: torch.cuda.current_stream().record_event().synchronize(), 1, 0),
    ],
)
def test_waits_and_uploads_are_counted_with_their_origin(x, action, waits, uploads):
    with stand_in.counting() as counts:
        action(x)
    assert (counts.waits, counts.uploads) == (waits, uploads), str(counts)
    assert all(place.startswith("tests/test_stand_in.py") for _, _, place in counts.origins)


def test_views_share_values_and_layouts_follow_changes_in_place(x):
    x.view(2, 2).T[0].view(torch.int32).zero_()
    assert x.tolist() == [0, 1, 0, 3]
    assert x.unsqueeze_(0).shape == (1, 4)
    assert torch.cat([x, x], out=x.new_empty(0)).shape == (2, 4)


def test_memory_that_was_never_written_is_poison(x):
    assert torch.empty(3, device="cuda").isnan().all()
    assert torch.empty_like(x).isnan().all()
    assert x.new_empty(3, dtype=torch.int32).min() > 1 << 30


def test_a_download_arrives_only_when_it_is_waited_for(x):
    early = torch.cuda.current_stream().record_event()
    host = x.to("cpu", non_blocking=True)
    late = torch.cuda.current_stream().record_event()
    x.zero_()
    early.synchronize()
    assert host.isnan().all()
    late.synchronize()
    assert host.tolist() == [0, 1, 2, 3]


def test_pinned_memory_must_not_change_under_an_upload(x):
    host = torch.zeros(4, pin_memory=True)
    x.copy_(host, non_blocking=True)
    host.numpy()[0] = 1
    with pytest.raises(stand_in.Hazard, match="overwritten"):
        torch.cuda.synchronize()


def test_copies_on_one_stream_may_share_pinned_memory(x):
    host = x.to("cpu", non_blocking=True)
    assert host.to("cuda", non_blocking=True).tolist() == [0, 1, 2, 3]


def test_a_stream_must_wait_for_what_another_computes():
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        moved = torch.ones(4).pin_memory().to("cuda", non_blocking=True)
    with pytest.raises(stand_in.Hazard, match="hasn't waited"):
        moved.sum()
    torch.cuda.current_stream().wait_stream(side)
    assert moved.sum() == 4


def test_memory_is_limited_and_comes_back_with_the_last_view():
    stand_in.set_memory_limit(torch.cuda.memory_allocated("cuda:1") + 4096, "cuda:1")
    view = torch.zeros(1024, device="cuda:1")[:1]
    assert torch.cuda.mem_get_info("cuda:1")[0] == 0
    with pytest.raises(torch.OutOfMemoryError):
        view + 1
    del view
    torch.zeros(1024, device="cuda:1")
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(1 << 50, device="cuda:1")


def test_an_injected_lack_of_memory_happens_once(x):
    stand_in.inject_out_of_memory(at_least=4096)
    x + 1
    with pytest.raises(torch.OutOfMemoryError):
        x.repeat(256)
    x.repeat(256)


@pytest.mark.parametrize("injected", [True, False])
def test_a_fatal_error_is_sticky(x, injected):
    if injected:
        stand_in.inject_fatal_error()
    message = "illegal memory access" if injected else "device-side assert"
    for action in (lambda: x[x.long() + 1], lambda: x + 1, x.cpu, torch.cuda.synchronize):
        with pytest.raises(torch.AcceleratorError, match=message):
            action()


def test_a_capture_has_no_effect_and_a_replay_uses_the_same_buffers(x):
    total = torch.zeros(1, device="cuda")
    graph, output = captured(lambda: scale(x.add_(1), x, total)[1:] + torch.arange(3, device="cuda"))
    assert (x.tolist(), total.item()) == ([0, 1, 2, 3], 0)
    assert output.isnan().all()
    x.fill_(2)
    with stand_in.counting() as counts:
        graph.replay()
    assert (counts.launches, counts.waits) == (1, 0)
    assert (output.tolist(), total.item()) == ([9, 10, 11], 12)


def test_a_stale_graph_input_gives_a_wrong_result(x):
    inputs = {"tensor": x, "scalar": torch.tensor(2.0)}

    def step():
        return inputs["tensor"] * inputs["scalar"]

    graph, output = captured(step)
    inputs["tensor"] = x + 1
    inputs["scalar"].fill_(3)
    graph.replay()
    assert step().tolist() == [3, 6, 9, 12]
    assert output.tolist() == [0, 2, 4, 6]


def test_a_graph_whose_input_was_freed_is_refused(x):
    inputs = [x + 1]
    graph, _ = captured(lambda: inputs[0] * 2)
    inputs.clear()
    with pytest.raises(stand_in.Hazard, match="freed"):
        graph.replay()


def test_a_replay_spoils_the_outputs_of_later_graphs_in_its_pool(x):
    pool = torch.cuda.graph_pool_handle()
    first, _ = captured(lambda: x + 1, pool=pool)
    second, output = captured(lambda: x + 2, pool=pool)
    second.replay()
    assert output.tolist() == [2, 3, 4, 5]
    first.replay()
    assert output.isnan().all()


def test_a_graph_copies_pinned_memory_at_each_replay(x):
    host = torch.zeros(4, pin_memory=True)
    indices = torch.empty(1, dtype=torch.int64, device="cuda")
    graph, output = captured(lambda: x.copy_(host, non_blocking=True)[indices])
    host.fill_(7)
    indices.zero_()
    with stand_in.counting() as counts:
        graph.replay()
    assert (counts.uploads, output.item()) == (1, 7)


@pytest.mark.parametrize("action", [lambda x: x[0].item(), lambda x: x.nonzero(), lambda x: torch.ones(4).cuda()])
def test_a_capture_refuses_to_wait(x, action):
    with pytest.raises(torch.AcceleratorError, match="during capture"):
        captured(lambda: action(x))
    assert x.sum() == 6


def test_another_thread_may_wait_only_if_the_capture_is_thread_local(x):
    with ThreadPoolExecutor(1) as other:
        assert captured(lambda: other.submit(x.tolist).result(), capture_error_mode="thread_local")[1] == [0, 1, 2, 3]
        with pytest.raises(torch.AcceleratorError, match="during capture"):
            captured(lambda: other.submit(x.tolist).result())


@torch.inference_mode(False)
def test_training_gives_what_it_gives_on_the_cpu():
    def train(device):
        torch.manual_seed(0)
        layer = torch.nn.Linear(4, 3).to(device)
        optimizer = torch.optim.AdamW(layer.parameters())
        for _ in range(3):
            optimizer.zero_grad()
            logits = layer(torch.randn(2, 4).to(device))
            torch.nn.functional.cross_entropy(logits * logits, torch.arange(2, device=device)).backward()
            optimizer.step()
        assert layer.weight.device.type == device
        return layer.weight.detach().cpu()

    assert_close(train("cuda"), train("cpu"))


@pytest.mark.parametrize("mode", [False], indirect=True)
def test_child_processes_have_the_device_too():
    program = "import torch; print(torch.ones(2, device='cuda:1').sum().device)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "cuda:1\n"
