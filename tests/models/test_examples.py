"""The trained policies in models/ solve their tasks, as exported files."""

import importlib

import pytest


@pytest.fixture
def examples(monkeypatch, pytestconfig):
    monkeypatch.syspath_prepend(pytestconfig.rootpath / "models")
    return importlib.import_module("evaluate")


@pytest.mark.parametrize(("name", "solved"), [("cartpole", 475), ("pendulum", -250), ("blind_cartpole", 475)])
def test_the_example_solves_its_task(examples, name, solved, tmp_path, pytestconfig):
    assert (pytestconfig.rootpath / "models" / f"{name}.safetensors").stat().st_size < 200_000
    agent = examples.export(name, tmp_path / name)
    assert examples.returns(name, agent, 10).mean() > solved
    if name == "blind_cartpole":
        assert examples.returns(name, agent, 10, forgets=True).mean() < 100
