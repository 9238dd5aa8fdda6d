"""That the pretend GPU allows and refuses what CUDA does."""

import pytest

from tests.engine.pretend_gpu import scenarios

pytestmark = pytest.mark.pretend_gpu


@pytest.mark.parametrize(
    ("expression", "device", "values"),
    [
        ("gpu[1:] + 1", "cuda:0", [2, 3]),
        ("gpu * cpu[2]", "cuda:0", [0, 2, 4]),
        ("gpu[cpu.long()]", "cuda:0", [0, 1, 2]),
        ("cpu.to(gpu) + gpu", "cuda:0", [0, 2, 4]),
        ("torch.nn.Parameter(gpu).data", "cuda:0", [0, 1, 2]),
        ("torch.zeros_like(gpu, device='cpu') + gpu.cpu()", "cpu", [0, 1, 2]),
        ("(cpu.cuda(), cpu.copy_(gpu * 2))[1]", "cpu", [0, 2, 4]),
    ],
)
def test_allowed(on_gpu, expression, device, values):
    assert on_gpu(scenarios.evaluate, expression) == (device, values)


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("gpu + cpu", "same device"),
        ("torch.cat([gpu, cpu])", "same device"),
        ("gpu + gpu.to('cuda:1')", "same device"),
        ("cpu[gpu.long()]", "same device"),
        ("cpu[0].add_(gpu[0])", "same device"),
        ("gpu.numpy()", "to numpy"),
        ("gpu.multinomial(1, generator=torch.Generator())", "device type for generator"),
    ],
)
def test_refused(on_gpu, expression, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        on_gpu(scenarios.evaluate, expression)


def test_a_graph_replays_operations_and_cannot_capture_a_sync(on_gpu):
    assert on_gpu(scenarios.replayed) == ([10, 11], 1)
    with pytest.raises(RuntimeError, match="not permitted when stream is capturing"):
        on_gpu(scenarios.capture_a_read)


def test_a_mismatch_planted_in_the_engine_is_caught(on_gpu, tiny_model):
    with pytest.raises(RuntimeError, match=r"same device, but \w+ got .*cpu"):
        on_gpu(scenarios.answer_with_positions_left_on_the_cpu, tiny_model("idefics3"))
