"""Episodes in a gymnasium environment, first with the file acting and then with the reference."""

import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from scipy.special import stdtrit

from policyport.contract import spaces
from policyport.contract.errors import InputError, PolicyportError
from policyport.contract.ports import Array, Arrays, StepSpec, observation_leaves
from policyport.contract.tolerance import concatenate
from policyport.parity.cases import Case, recorded_case
from policyport.parity.reference import Reference, last_line
from policyport.parity.verdict import CheckReport, ClosedLoop, Returns
from policyport.runtime.agent import Agent
from policyport.runtime.runner import Runner
from policyport.runtime.vector_env import VectorAgent

# An id, or a function that makes one environment or a vector of them.
EnvSource = str | Callable[[], Any]

# An environment without a time limit would never end for a good policy.
_ENDLESS_STEPS = 10_000
_MOST_ENVS = 16
# Steps are kept for comparison until they hold this many rows.
_KEPT_ROWS, _KEPT_IMAGE_ROWS = 20_000, 128


class Outcome(NamedTuple):
    backend: str
    # What the file saw while it acted.
    cases: list[Case]
    closed_loop: ClosedLoop | None
    # Why the file's episodes stopped early, if they did.
    problem: str | None

    def added_to(self, report: CheckReport) -> CheckReport:
        stopped = {"status": "failed", "reason": self.problem}
        verdicts = tuple(
            verdict.model_copy(update=stopped) if verdict.passed and verdict.backend == self.backend else verdict
            for verdict in report.verdicts
        )
        changes = {"verdicts": verdicts, "notes": (*report.notes, f"{self.problem}.")}
        return report.model_copy(update=changes if self.problem else {"closed_loop": self.closed_loop})


def close_loop(runner: Runner, reference: Reference, env: EnvSource, episodes: int, seed: int) -> Outcome:
    arena = _Arena(env, reference.spec, episodes, seed)
    try:
        own = arena.play(_Recorder(reference.runner, 0))
    except PolicyportError:
        raise
    except Exception as error:  # The environment is other people's code.
        raise InputError(f"{arena.name} fails with the reference acting ({last_line(error)}). Fix it.") from error
    recorder, loop, problem = _Recorder(runner, _KEPT_IMAGE_ROWS if reference.takes_images else _KEPT_ROWS), None, None
    try:
        loop = ClosedLoop(env=arena.name, backend=runner.backend, exported=arena.play(recorder), reference=own)
    except Exception as error:  # The same episodes just ran with the reference, so the file is at fault.
        problem = f"{arena.name} stopped with this file acting ({last_line(error)})"
    if not recorder.inputs:
        return Outcome(runner.backend, [], loop, problem)
    inputs, first = concatenate(recorder.inputs), np.array(recorder.first)
    case = recorded_case(f"the episodes of {arena.name}", reference, inputs, first)
    return Outcome(runner.backend, [case], loop, problem)


class _Recorder(Runner):
    """Keeps the inputs of the first steps, up to `rows` rows."""

    def __init__(self, runner: Runner, rows: int) -> None:
        super().__init__(runner.backend, runner.spec, runner.placement, runner.provider)
        self._runner, self._room = runner, rows
        self.inputs: list[Arrays] = []
        self.first: list[Array] = []
        self._latest: Arrays = {}

    def run(self, inputs: Arrays) -> Arrays:
        self._latest = inputs
        return self._runner.run(inputs)

    def scores(self, inputs: Arrays) -> Array:
        return self._runner.scores(inputs)

    def keep(self, first: Array) -> None:
        if self._room > 0:
            self.inputs.append({name: value.copy() for name, value in self._latest.items() if name != "state"})
            self.first.append(first)
            self._room -= len(first)


@dataclass
class _Arena:
    env: EnvSource
    spec: StepSpec
    episodes: int
    seed: int

    @property
    def name(self) -> str:
        return self.env if isinstance(self.env, str) else "the given environment"

    def play(self, recorder: _Recorder) -> Returns:
        """Each row plays a set number of episodes: taking the first that end would favour short ones."""
        with closing(self._make()) as envs:
            self._require_fit(envs)
            owed = np.bincount(np.arange(self.episodes) % envs.num_envs, minlength=envs.num_envs)
            running = np.zeros(envs.num_envs)
            returns: list[list[float]] = [[] for _ in owed]
            for step in VectorAgent(Agent(recorder, self.seed), envs).rollout(self.seed):
                recorder.keep(step.first)
                running += step.reward
                for row in np.flatnonzero(step.done & (owed > 0)):
                    returns[row].append(float(running[row]))
                running[step.done] = 0
                owed -= step.done
                if (owed <= 0).all():
                    break
        return _summarised([value for row in returns for value in row])

    def _make(self) -> Any:
        made = self._make_one()
        if isinstance(made, gymnasium.vector.VectorEnv):
            return made
        others = [self._make_one] * (min(self.episodes, _MOST_ENVS) - 1)
        return gymnasium.vector.SyncVectorEnv([lambda: made, *others])

    def _make_one(self) -> Any:
        if not isinstance(self.env, str) and not callable(self.env):
            raise InputError("env takes a gymnasium id, or a function that makes the environment. Pass one of those.")
        try:
            env = gymnasium.make(self.env) if isinstance(self.env, str) else self.env()
        except (gymnasium.error.Error, ImportError) as error:
            raise InputError(f"Cannot make the environment {self.name}: {error}") from error
        if isinstance(env, gymnasium.vector.VectorEnv) or (env.spec and env.spec.max_episode_steps):
            return env
        return gymnasium.wrappers.TimeLimit(env, _ENDLESS_STEPS)

    def _require_fit(self, envs: Any) -> None:
        observations, actions = (spaces.as_space(x) for x in (envs.single_observation_space, envs.single_action_space))
        own = self.spec.action_space
        if own is None:
            raise InputError("This model has no action space, so it cannot play episodes. Drop --env.")
        if _layout(observations) != _layout(self.spec.observation_space) or not _takes(actions, own):
            found, needed = (
                " -> ".join(map(spaces.describe_space, pair))
                for pair in ((observations, actions), (self.spec.observation_space, own))
            )
            raise InputError(
                f"{self.name} has the spaces {found}, and the policy has {needed}. Name the environment that it "
                "was trained in. If that needs wrappers, pass check_bundle a function that makes it."
            )


def _layout(space: spaces.Space) -> dict[str, tuple[int, ...]]:
    return {name: leaf.shape for name, leaf in observation_leaves(space).items()}


def _takes(env: spaces.Space, policy: spaces.Space) -> bool:
    """Bounds may differ: some libraries leave clipping to the environment."""
    if isinstance(env, spaces.Box) and isinstance(policy, spaces.Box):
        return env.shape == policy.shape
    return spaces.describe_space(env) == spaces.describe_space(policy)


def _summarised(returns: list[float]) -> Returns:
    if not np.isfinite(returns).all():
        raise ValueError("a reward is NaN or infinite")
    mean, count, interval = float(np.mean(returns)), len(returns), None
    if count > 1:
        margin = float(stdtrit(count - 1, 0.975) * np.std(returns, ddof=1) / math.sqrt(count))
        interval = (mean - margin, mean + margin)
    return Returns(returns=tuple(returns), mean=mean, interval=interval)
