import sys

import numpy as np
import pytest

from policyport.native import cache, compiler
from tests.native.graphs import Graph, compiled, reference, runnable_targets

OBS = {"obs": np.ones((1, 5), np.float32)}


def model(seed=0):
    graph = Graph(seed)
    return graph.step(action=graph.mlp(graph.input("obs", 5), [5, 9, 2]))


@pytest.fixture
def compiles(cache_folder, monkeypatch):
    """Loads a model, checks its answer, and says whether the compiler ran."""
    runs, compile_step = [], compiler.compile_step
    monkeypatch.setattr(compiler, "compile_step", lambda *arguments: runs.append(1) or compile_step(*arguments))

    def load(seed=0, target=None):
        runs.clear()
        action = compiled(model(seed), target).run(OBS)["action"]
        np.testing.assert_allclose(action, reference(model(seed), OBS)["action"], atol=1e-6)
        return bool(runs)

    return load


def test_code_is_reused_only_for_the_same_model_processor_and_compiler(compiles, monkeypatch):
    assert [compiles(), compiles(), compiles(seed=1), compiles()] == [True, False, True, False]
    assert all(compiles(target=target) for target in runnable_targets()[1:])
    monkeypatch.setattr(cache, "_compiler_version", lambda: "later")
    assert compiles()


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: data + b"\0",
        lambda data: data[:2000] + bytes([data[2000] ^ 1]) + data[2001:],
        lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
    ],
)
def test_a_damaged_entry_is_rebuilt(compiles, cache_folder, damage):
    compiles()
    [entry] = cache_folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compiles(), compiles()] == [True, False]


def test_an_entry_under_another_name_is_not_run(compiles, cache_folder):
    compiles(), compiles(seed=1)
    first, second = cache_folder.iterdir()
    first.write_bytes(second.read_bytes())
    assert compiles() + compiles(seed=1) == 1


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")
def test_a_folder_that_others_can_write_is_not_trusted(compiles, cache_folder):
    compiles()
    cache_folder.chmod(0o777)
    assert compiles()


def test_a_folder_that_cannot_be_made_costs_only_time(compiles, cache_folder):
    cache_folder.touch()
    assert compiles() and compiles()


def test_the_oldest_entries_go_when_the_cache_is_full(compiles, cache_folder, monkeypatch):
    compiles()
    [entry] = cache_folder.iterdir()
    monkeypatch.setattr(cache, "MAX_BYTES", 1.5 * entry.stat().st_size)
    assert [compiles(seed=1), compiles(seed=1), compiles()] == [True, False, True]
