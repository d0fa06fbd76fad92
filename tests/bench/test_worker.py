import os
import time

import pytest

from policyport.bench.worker import Worker, WorkerFailed, tell_parent


def dawdle(draft):
    draft.touch()
    try:
        tell_parent("writing")
        time.sleep(600)
    finally:
        draft.unlink()


def test_a_stopped_worker_cleans_up_after_itself(tmp_path):
    worker = Worker(60, progress=lambda message: worker.stop())
    with pytest.raises(WorkerFailed):
        worker.call(dawdle, tmp_path / "draft")
    assert not (worker.alive or (tmp_path / "draft").exists())


def test_what_a_library_prints_does_not_reach_the_replies():
    worker = Worker(60)
    assert worker.call(os.write, 1, b"noise") == 5
    assert worker.call(os.getpid) != os.getpid()
    worker.close()
