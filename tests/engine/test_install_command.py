"""The command that mends PyTorch can be pasted into the user's shell, wherever Python lies."""

import shlex

import pytest

from vlmdemo.engine import gpu_probe


@pytest.fixture
def advise(monkeypatch):
    def advise(system, python):
        monkeypatch.setattr(gpu_probe.platform, "system", lambda: system)
        monkeypatch.setattr(gpu_probe.sys, "executable", python)
        return gpu_probe.why_unusable(gpu_probe.Card("RTX 4070"), cuda_version=None).partition("run: ")[2]

    return advise


def test_a_plain_windows_path_gives_one_command(advise):
    assert advise("Windows", r"C:\vlm\.venv\python.exe").startswith(r"C:\vlm\.venv\python.exe -m pip install")


def test_each_windows_shell_gets_its_own_quoting(advise):
    python = r"C:\Users\Pat O'Neil\python.exe"
    powershell, command_prompt = advise("Windows", python).split(" (in PowerShell), or ")
    assert powershell.startswith(r"& 'C:\Users\Pat O''Neil\python.exe' -m pip install")
    assert command_prompt.startswith(f'"{python}" -m pip install')


def test_a_posix_shell_reads_the_path_as_one_word(advise):
    python = "/home/pat/my $work (2)/python"
    assert shlex.split(advise("Linux", python))[:3] == [python, "-m", "pip"]
