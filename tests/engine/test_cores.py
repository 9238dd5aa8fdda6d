import pytest
import torch

from tests.support import ask, user
from vlmdemo.core.settings import Settings
from vlmdemo.engine.engine import Engine
from vlmdemo.engine.local import cores
from vlmdemo.engine.local.devices import Device


@pytest.mark.parametrize(
    ("count", "usual", "quota", "others", "expected"),
    [
        (2, 2, "max", [0.1, 0.67, 2, 0], [2, 1, 1, 2]),
        (16, 8, "max", [1, 8, 10], [8, 8, 6]),  # a core's second thread is free for others
        (64, 32, "200000", [5], [2]),
    ],
)
def test_threads_follow_the_free_cores(monkeypatch, tmp_path, count, usual, quota, others, expected):
    machine = {"now": 0, "others": 0, "threads": usual}
    (tmp_path / "cpu.max").write_text(f"{quota} 100000\n")
    monkeypatch.setattr(cores, "_QUOTA_FILE", tmp_path / "cpu.max")
    monkeypatch.setattr(cores, "usable_cores", lambda: set(range(count)))
    monkeypatch.setattr(cores, "_measure_other_processes_s", lambda: machine["others"])
    monkeypatch.setattr(cores, "monotonic", lambda: machine["now"])
    monkeypatch.setattr(torch, "get_num_threads", lambda: machine["threads"])
    monkeypatch.setattr(torch, "set_num_threads", lambda threads: machine.update(threads=threads))
    watcher, chosen = cores.ThreadTuner(Device("cpu")), []
    with watcher.manage_threads():
        for busy in others:
            machine.update(now=machine["now"] + 1, others=machine["others"] + busy)
            watcher.adjust()
            chosen.append(machine["threads"])
    assert chosen == expected
    assert machine["threads"] == usual


@pytest.mark.parametrize(("max_running", "adjusts"), [(1, False), (2, True)])
def test_one_at_a_time_keeps_the_threads_so_that_answers_repeat_exactly(tiny_model, monkeypatch, max_running, adjusts):
    """MKL's products round differently with another number of threads."""
    asked = []
    monkeypatch.setattr(cores, "_WINDOW_S", -1)
    monkeypatch.setattr(cores, "_measure_other_processes_s", lambda: asked.append(True) or 0)
    engine = Engine(Settings(device="cpu", max_running=max_running))
    asked.clear()
    assert ask(engine, tiny_model("isaac"), user("Hi")).tokens
    assert bool(asked) == adjusts
