"""`LocalModel` loads its engine once, and never keeps one for outdated settings."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import torch

from ata_integrations import LocalModel


def test_concurrent_first_use_loads_engine_once(monkeypatch):
    class BarrierLock:
        """A lock that is granted only after every thread has requested it."""

        def __enter__(self):
            barrier.wait(timeout=30)
            lock.acquire()

        def __exit__(self, *_):
            lock.release()

    barrier, lock = threading.Barrier(3), threading.Lock()
    get_engine = Mock(side_effect=lambda *_: Mock(is_stale=False))
    monkeypatch.setattr("ata_integrations.model.LOADING_LOCK", BarrierLock())
    monkeypatch.setattr("ata_integrations.backends.local_engine.get_shared_engine", get_engine)
    llm = LocalModel()
    with ThreadPoolExecutor(3) as pool:
        assert len(set(pool.map(lambda _: llm.engine, range(3)))) == get_engine.call_count == 1


def test_copy_with_changed_dtype_gets_new_engine(tiny):
    float16_llm = tiny.model_copy(update={"dtype": "float16"})
    assert float16_llm.engine.loaded_model.runner.model.dtype == torch.float16
    assert tiny.engine.loaded_model.runner.model.dtype == torch.float32


def test_pickle_excludes_weights(tiny):
    assert len(pickled := pickle.dumps(tiny)) < 2000
    assert pickle.loads(pickled).engine is tiny.engine
