import pytest
import torch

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
    monkeypatch.setattr(cores, "_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr(cores, "_usable", lambda: set(range(count)))
    monkeypatch.setattr(cores, "_others_s", lambda: machine["others"])
    monkeypatch.setattr(cores, "monotonic", lambda: machine["now"])
    monkeypatch.setattr(torch, "get_num_threads", lambda: machine["threads"])
    monkeypatch.setattr(torch, "set_num_threads", lambda threads: machine.update(threads=threads))
    watcher, chosen = cores.Cores(Device("cpu")), []
    with watcher.chosen():
        for busy in others:
            machine.update(now=machine["now"] + 1, others=machine["others"] + busy)
            watcher.adjust()
            chosen.append(machine["threads"])
    assert (chosen, machine["threads"]) == (expected, usual)
