"""Records an episode and serves a model's views of it, through the same History code as the exported state."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from policyport.contract.errors import InputError
from policyport.models.step.history import History
from policyport.models.step.views import View, recurrent_views

_RECORDED = View(used_for_compute_actions=False)

DEFAULT_VIEWS: Mapping[str, View] = {
    "obs": View(),
    "new_obs": View("obs", 1, used_for_compute_actions=False),
    "prev_actions": View("actions", -1),
    "prev_rewards": View("rewards", -1),
    **dict.fromkeys(("actions", "rewards", "dones", "infos", "eps_id", "unroll_id", "agent_index", "t"), _RECORDED),
}
PPO_VIEWS: Mapping[str, View] = dict.fromkeys(
    ("vf_preds", "action_dist_inputs", "action_logp", "advantages", "value_targets"), _RECORDED
)


def merge_views(
    model: Mapping[str, View],
    trainer: Mapping[str, View] | None = None,
    initial_states: Sequence[Tensor] = (),
    max_seq_len: int = 20,
) -> dict[str, View]:
    """The defaults, under the model's views, under a trainer's.

    Initial state i adds `state_in_i` and `state_out_i` unless the model declares them, and is what any view of
    that state reads before the episode.
    """
    wired = recurrent_views(*(state.numel() for state in initial_states), max_seq_len=max_seq_len)
    views = {**DEFAULT_VIEWS, **wired, **model, **(trainer or {})}
    states = {f"state_out_{index}": state for index, state in enumerate(initial_states)}
    for name, view in views.items():
        if (state := states.get(view.data_col or name)) is not None:
            views[name] = replace(view, shape=tuple(state.shape), initial=state.flatten().tolist())
    return views


class Trajectory:
    """One episode: `inputs()`, act, `add(...)`, and so on; `fragment()` takes the steps since it was last called.

    Values have no batch axis, and observations are as the network reads them. Only the steps that a view can
    still reach are kept.
    """

    def __init__(
        self, views: Mapping[str, View], first_obs: Any, max_seq_len: int = 20, eps_id: int = 0, agent_index: int = 0
    ) -> None:
        self.views, self.max_seq_len = dict(views), max_seq_len
        self.steps = 0
        self._ids = {"eps_id": eps_id, "agent_index": agent_index, "unroll_id": 0}
        self._first = _copied(first_obs)
        self._columns = {"obs": [self._first]}
        self._infos: list[Any] = []
        self._histories: dict[tuple[str, torch.Size], History] = {}
        # The steps that the current fragment, and the stored values, begin with.
        self._fragment_start = self._stored_start = 0

    def inputs(self) -> dict[str, Tensor]:
        """What acting sees now, as a batch of one: the argument of `network.act`."""
        acting = {name: view for name, view in self.views.items() if view.used_for_compute_actions}
        for name, view in acting.items():
            view.check_for_acting(name)
        return {name: self._rows(name, self.steps, self.steps + 1) for name in acting}

    def add(self, action: Any, reward: Any, next_obs: Any, done: bool = False, info: Any = None, **made: Any) -> None:
        """Record a step. `made` holds what else acting gave, such as `state_out_0` or `vf_preds`."""
        reward = torch.as_tensor(reward, dtype=torch.float32)
        step = (
            {"obs": next_obs, "actions": action, "rewards": reward, "dones": done, "t": self.steps} | self._ids | made
        )
        if self.steps and step.keys() != self._columns.keys():
            changed = ", ".join(sorted(step.keys() ^ self._columns.keys()))
            raise InputError(
                f"Step {self.steps} differs from the ones before in: {changed}. Record the same each time."
            )
        for column, value in step.items():
            self._columns.setdefault(column, []).append(_copied(value))
        self._infos.append({} if info is None else info)
        self.steps += 1

    def fragment(self) -> dict[str, Any]:
        """Every view of the new steps, for postprocessing, and `seq_lens` if the model is recurrent.

        A view of a column that was not recorded, such as `advantages`, is zeros for postprocessing to replace.
        """
        start, stop = self._fragment_start, self.steps
        if start == stop:
            raise InputError("The trajectory has no new step. Add one before asking for a fragment.")
        batch: dict[str, Any] = {
            name: self._infos if name == "infos" else self._rows(name, start, stop, view.batch_repeat_value)
            for name, view in self.views.items()
        }
        if "state_in_0" in self.views:
            batch["seq_lens"] = torch.tensor(cut(stop - start, self.max_seq_len))
        self._start_fragment()
        return batch

    def for_training(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in batch.items() if self.views.get(name, _RECORDED).used_for_training}

    def _start_fragment(self) -> None:
        depth = max((history.depth for history in self._histories.values()), default=0)
        # One step stays in any case, to tell each column's shape and type.
        dropped = max(0, self.steps - max(depth, 1) - self._stored_start)
        self._columns = {column: values[dropped:] for column, values in self._columns.items()}
        self._stored_start += dropped
        self._fragment_start, self._infos = self.steps, []
        self._ids["unroll_id"] += 1

    def _rows(self, name: str, start: int, stop: int, stride: int = 1) -> Tensor:
        view = self.views[name]
        column = view.data_col or name
        values = self._columns.get(column, [])
        like = values[0] if values else torch.zeros(tuple(view.shape), dtype=getattr(torch, view.dtype))
        if (name, like.shape) not in self._histories:
            self._histories[name, like.shape] = History(column, like.shape, {name: view})
        history = self._histories[name, like.shape]
        first, last = start - history.depth, stop + max(0, *view.offsets())
        recorded = values[max(first, 0) - self._stored_start : last - self._stored_start]
        before = like.new_zeros(0)
        if first < 0:
            padding = history.before_episode(self._first.reshape(1, -1))
            before = padding[0, first * history.width :].to(like)
        timeline = torch.cat([before, *(value.flatten() for value in recorded)])
        timeline = torch.cat([timeline, like.new_zeros((last - first) * history.width - len(timeline))])
        window = (last - first - (stop - start) + 1) * history.width
        return history.select(timeline.unfold(0, window, stride * history.width))[name].clone(
            memory_format=torch.contiguous_format
        )


def cut(steps: int, max_seq_len: int) -> list[int]:
    """The lengths of a run of steps, cut into sequences."""
    return [min(max_seq_len, steps - start) for start in range(0, steps, max_seq_len)]


def _copied(value: Any) -> Tensor:
    """Environments reuse their arrays."""
    return torch.as_tensor(value).detach().clone()
