import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.engine.pretend_gpu import cuda


@pytest.fixture(scope="package")
def on_gpu():
    """Calls a module's function in the one process that has the pretend GPU."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), cuda.install) as process:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("HF_HUB_OFFLINE", "1")
            process.submit(int).result()  # which starts it
        yield lambda function, *arguments, **options: process.submit(function, *arguments, **options).result()
