"""A decoder that hangs, crashes or runs wild costs one request."""

import os
import pickle
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support import CAT
from vlmdemo.core.errors import UserError
from vlmdemo.media import open_media
from vlmdemo.media.decoding import WorkerJob, send_heartbeat
from vlmdemo.media.worker_pool import run_in_worker


def run(work, *arguments, seconds=60):
    return run_in_worker(WorkerJob("odd.png", pickle.dumps(work), seconds, 10**6, arguments))


def hang(until=None):
    while not (until and until.exists()):
        time.sleep(0.05)
    yield


def crash():
    yield os.kill(os.getpid(), signal.SIGSEGV)


def hoard():
    yield len(bytearray(10**10))


def plod():
    for _ in range(30):
        time.sleep(0.1)
        send_heartbeat()
    yield "done"


def pids():
    while True:
        yield os.getpid(), bytes(10**6)


@pytest.mark.parametrize(
    ("work", "seconds", "cause"),
    [(hang, 1, "still being decoded after 1 s"), (crash, 60, "crashed its decoder"), (hoard, 60, "more memory")],
)
def test_the_file_is_named_and_the_next_one_works(work, seconds, cause):
    with pytest.raises(UserError, match=rf"^odd\.png .*{cause}"):
        list(run(work, seconds=seconds))
    assert open_media(CAT)[0].load().size == (451, 300)


def test_a_slow_file_is_not_taken_for_one_that_hangs():
    assert list(run(plod, seconds=2)) == ["done"]


@pytest.mark.slow
def test_files_that_hang_do_not_hold_up_the_others(tmp_path):
    with ThreadPoolExecutor(5) as threads:
        hanging = [threads.submit(list, run(hang, tmp_path / "go on")) for _ in range(5)]
        time.sleep(0.5)
        assert open_media(CAT)[0].size == (451, 300) and not any(each.done() for each in hanging)
        (tmp_path / "go on").touch()


def test_giving_up_halfway_ends_the_worker():
    frames = run(pids)
    pid, _ = next(frames)
    frames.close()
    assert pid != os.getpid() and not psutil.pid_exists(pid)


def test_a_worker_killed_while_idle_costs_nothing():
    (picture,) = open_media(CAT)
    for child in psutil.Process().children():
        if "vlmdemo.media.worker" in child.cmdline():
            child.kill()
            while child.status() != psutil.STATUS_ZOMBIE or child.num_threads() > 1:  # its threads end later
                time.sleep(0.01)
    assert picture.load().size == (451, 300)


def killed_once(flag, after=0):
    for number in range(3):
        if number == after and not flag.exists():
            flag.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        yield number


@pytest.mark.parametrize("after", [0, 2])
def test_a_job_whose_worker_was_killed_from_outside_goes_on_in_another(tmp_path, after):
    assert list(run(killed_once, tmp_path / "killed", after)) == [0, 1, 2]


def killed_by(number):
    yield os.kill(os.getpid(), number)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_worker_that_is_killed_again_is_not_blamed_on_damage(number):
    with pytest.raises(UserError, match=rf"^odd\.png .*stopped from outside \({number.name}\)") as raised:
        list(run(killed_by, number))
    assert "damaged" not in str(raised.value)
