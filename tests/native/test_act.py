"""The generated `act`: which calls it serves, and that it then does exactly what the Python one does."""

import gc
import inspect
import sys
import threading
import tracemalloc
from contextlib import contextmanager

import numpy as np
import pytest
from onnx import TensorProto

from policyport.contract import spaces
from policyport.contract.errors import InputError, NonFiniteOutput
from policyport.runtime.agent import Agent
from tests.native.graphs import Graph, compiled, reference


class PythonAgent(Agent):
    """A subclass's own `act` is never replaced."""

    def act(self, obs, reward=None, mask=None):
        return super().act(obs, reward, mask)


@contextmanager
def python_calls():
    """The names of the Python functions that run inside the block."""
    names = []
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    try:
        yield names
    finally:
        sys.setprofile(None)


def every_port():
    """A step with every kind of input. Its action overflows when `position` is huge."""
    g = Graph()
    leaves = {
        "cell": spaces.Discrete(n=3),
        "height": spaces.Box(shape=(2,), dtype="float64"),
        "image": spaces.Box.between(0, 255, (2, 9), np.uint8),
        "position": spaces.Box(shape=(19,)),
    }
    ports = [g.input(f"obs.{key}", *leaf.shape, dtype=getattr(leaf, "dtype", "int64")) for key, leaf in leaves.items()]
    ports += [g.input("state", 5), g.input("reward"), g.input("mask", 4, dtype="bool"), g.input("noise", 3)]
    x = g.Concat(*(g.Flatten(g.Cast(port, to=TensorProto.FLOAT)) for port in ports), axis=1)
    described = {"observation_space": spaces.Dict(spaces=leaves), "choices": (1, 3)}
    return g, g.step(described, action=g.linear(g.Mul(x, x), 53, 3), next_state=g.Tanh(g.linear(x, 53, 5)))


@pytest.fixture(scope="module")
def runner():
    return compiled(every_port()[1])


@pytest.fixture(scope="module")
def mlp():
    graph = Graph()
    return graph.step(action=graph.mlp(graph.input("obs", 17), [17, 300, 300, 6], "Relu"))


def well_formed(random, batch=()):
    obs = {
        "cell": random.integers(3, size=batch),
        "height": random.normal(size=(*batch, 2)),
        "image": random.integers(256, size=(*batch, 2, 9), dtype=np.uint8),
        "position": random.normal(size=(*batch, 19)).astype(np.float32),
    }
    return {"obs": obs, "reward": random.normal(size=batch), "mask": np.resize([True, False, True, False], (*batch, 4))}


def changed(call, name, change):
    if name in call:
        return call | {name: change(call[name])}
    return call | {"obs": call["obs"] | {name: change(call["obs"][name])}}


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("cell", int),
        ("cell", np.int64),
        ("reward", float),
        ("reward", np.float32),
        ("reward", lambda x: x[None]),
        ("position", lambda x: x.astype(np.float64)),
        ("height", lambda x: x.astype(np.float32)),
    ],
)
def test_usual_calls_run_no_python_but_the_noise(runner, name, change):
    agent, random = Agent(runner), np.random.default_rng(0)
    agent.act(**well_formed(random))
    call = changed(well_formed(random), name, change)
    with python_calls() as names:
        agent.act(**call)
        agent.act(*call.values())
        agent.act(call["obs"], mask=call["mask"], reward=call["reward"])
    assert set(names) <= {"_draw_noise", "__exit__", "python_calls"}


def spoiled(value):
    def change(array):
        array = np.array(array, np.result_type(array, value))
        array.flat[-1] = value
        return array

    return change


def unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


CHANGES = [
    *map(spoiled, [np.nan, np.inf, np.float64(1e300), np.float32(1e30), np.int64(-1), np.int64(3), np.int64(256)]),
    *(lambda x, dtype=dtype: x.astype(dtype) for dtype in ("f2", "f4", "f8", ">f4", ">i8", "i4", "u1", "?", "O", "U3")),
    *(lambda x, other=other: other for other in (None, 1, 2**70, 0.5, True, "1", b"1", {}, np.float32(1), np.True_)),
    np.ndarray.tolist,
    np.zeros_like,
    np.asfortranarray,
    np.ma.masked_array,
    unaligned,
    lambda x: x[None],
    lambda x: x[..., None],
    lambda x: x.reshape(-1)[1:],
    lambda x: np.flip(np.flip(x).copy()),
    lambda x: np.broadcast_to(x.flat[0], x.shape),
]


def outcome(agent, call):
    try:
        return agent.act(**call), agent.state
    except (InputError, NonFiniteOutput) as error:
        return repr(error), agent.state


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("batch", [(), (1,), (3,)])
def test_any_call_ends_as_it_does_in_python(runner, batch):
    random, errors = np.random.default_rng(0), set()
    for name in ("cell", "height", "image", "position", "reward", "mask"):
        for change in CHANGES:
            agents = Agent(runner, seed=1), PythonAgent(runner, seed=1)
            odd = changed(well_formed(random, batch), name, lambda x, change=change: change(np.asarray(x)))
            for call in (well_formed(random, batch), odd):
                found, expected = (outcome(agent, call) for agent in agents)
                np.testing.assert_equal(found, expected, f"{name}: {call}")
            errors.add(str(found[0]).partition("(")[0])
    assert {"InputError", "NonFiniteOutput"} <= errors


def test_wrong_arguments_get_pythons_own_errors(mlp):
    agent, obs = Agent(compiled(mlp)), np.zeros(17, np.float32)
    agent.act(obs)
    assert list(inspect.signature(agent.act).parameters) == ["obs", "reward", "mask"]
    for arguments, keywords in [((), {}), ((obs,) * 4, {}), ((obs,), {"obs": obs}), ((obs,), {"masks": None})]:
        with pytest.raises(TypeError):
            agent.act(*arguments, **keywords)


def test_calls_leak_neither_references_nor_memory(mlp):
    agent, obs = Agent(compiled(mlp)), np.zeros(17, np.float32)
    agent.act(obs)
    watched = obs, obs.dtype, np.ndarray, None
    gc.collect()
    counts = np.array([sys.getrefcount(value) for value in watched])
    tracemalloc.start()
    for _ in range(5000):
        agent.act(obs)
    grown, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert grown < 5000
    assert np.abs([sys.getrefcount(value) for value in watched] - counts).max() < 50


def test_act_outlives_its_agent_and_other_agents(mlp):
    obs = np.ones((1, 17), np.float32)
    act, *others = (Agent(compiled(mlp)).act for _ in range(3))
    del others
    gc.collect()
    for _ in range(2):
        np.testing.assert_allclose(act(obs), reference(mlp, {"obs": obs})["action"], atol=1e-5)


@pytest.mark.parametrize(("threads", "batch"), [(2, 131), (3, 1000), (7, 2049)])
def test_threads_share_a_large_batch_and_change_no_bit(mlp, threads, batch):
    obs = np.random.default_rng(0).normal(size=(batch, 17)).astype(np.float32)
    runner = compiled(mlp, threads=threads)
    assert runner.bind(batch).step.threads == threads and runner.bind(8).step.threads == 1
    agent, expected = Agent(runner), Agent(compiled(mlp)).act(obs)
    for _ in range(3):
        np.testing.assert_array_equal(agent.act(obs), expected)


def test_a_large_batch_releases_the_gil(mlp):
    """With no forced switches, this thread runs again before the other has finished only if that one lets go."""
    binding, order = compiled(mlp).bind(20_000), []
    worker = threading.Thread(target=lambda: order.append(binding.run() or "stepped"))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(60)
    try:
        worker.start()
        order.append("waiting")
        worker.join()
    finally:
        sys.setswitchinterval(interval)
    assert order == ["waiting", "stepped"]


@pytest.mark.parametrize("obs", [np.zeros((2, 16), np.float32), np.zeros((2, 17), np.uint8), np.zeros(17, np.float32)])
def test_the_runner_gives_machine_code_only_arrays_that_fit(mlp, obs):
    with pytest.raises(InputError, match="the step takes obs"):
        compiled(mlp).run({"obs": obs})
