"""The branches for Apple's GPU, on a device that has its name and computes on the CPU."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import core_model_loading

from tests.engine.test_together import loaded
from tests.support import ask, request, user
from vlmdemo.core.settings import Settings
from vlmdemo.engine.engine import Engine
from vlmdemo.engine.local.decode import batched
from vlmdemo.engine.local.decode.decoder import Decoder
from vlmdemo.engine.local.devices import Device


@pytest.fixture
def mac_engine(monkeypatch):
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "0")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.mps, "is_macos_or_newer", lambda major, minor: True)
    answers = {"recommended_max_memory": 10**10, "current_allocated_memory": 0, "driver_allocated_memory": 0}
    for name, value in (answers | {"synchronize": None, "empty_cache": None}).items():
        monkeypatch.setattr(torch.mps, name, lambda value=value: value)
    monkeypatch.setattr(Device, "choose_placement", lambda *_: {"device_map": "cpu"})
    return Engine(Settings(device="mps", stop_on_repeat=False))


def test_a_load_takes_turns_with_decoding_and_stays_on_one_thread(mac_engine, tiny_model, monkeypatch):
    in_use, overlaps, order, loading_threads = threading.Lock(), [], [], set()

    def watch(name, function):
        def watched(*arguments, **options):
            if not in_use.acquire(blocking=False):
                overlaps.append(name)
                return function(*arguments, **options)
            try:
                order.append(name)
                if name == "convert":
                    loading_threads.add(threading.get_ident())
                time.sleep(0.005)
                return function(*arguments, **options)
            finally:
                in_use.release()

        return watched

    talker, newcomer = tiny_model("isaac"), tiny_model("molmo2")
    events = mac_engine.answer(request(talker, user("Hi"), max_new_tokens=3000))
    while not hasattr(next(events), "probability"):
        pass
    monkeypatch.setattr(Decoder, "__call__", watch("decode", Decoder.__call__))
    monkeypatch.setattr(core_model_loading, "_materialize_copy", watch("convert", core_model_loading._materialize_copy))
    with ThreadPoolExecutor(1) as threads:
        second = threads.submit(ask, mac_engine, newcomer, user("Hi"))
        while not second.done():
            next(events)
    events.close()

    assert second.result().finish == "length"
    assert not overlaps
    assert len(loading_threads) == 1
    last_conversion = len(order) - order[::-1].index("convert")
    assert "decode" in order[order.index("convert") : last_conversion]


def test_a_batch_keeps_one_shape_from_token_to_token(mac_engine, tiny_model, monkeypatch):
    lengths, forward = [], batched.forward_on_shared_cache
    monkeypatch.setattr(batched, "forward_on_shared_cache", lambda *given: lengths.append(given[-1]) or forward(*given))
    loop = loaded(mac_engine, tiny_model("isaac"))
    tasks = [loop.send(request(tiny_model("isaac"), user("Hi"), max_new_tokens=20), visitor) for visitor in "ab"]
    loop.until(lambda: all(task.outcome for task in tasks))
    assert len(lengths) > 5
    assert set(lengths) == {256}
