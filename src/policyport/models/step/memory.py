"""Packs the history that views need into the step's one `state` row, where zeros start an episode."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from policyport.contract.ports import StateSlot
from policyport.models.step.history import History, join
from policyport.models.step.views import View, is_observation


class Track(nn.Module):
    """One column's share of the state.

    The newest observation and reward arrive through ports, so the state holds only the steps before them.
    Actions and network outputs are stored as they are made.
    """

    __constants__ = ("column", "arrives", "is_reward", "size", "width", "pads")

    def __init__(self, column: str, shape: Sequence[int], views: Mapping[str, View]) -> None:
        super().__init__()
        for name, view in views.items():
            view.check_for_acting(name, deployed=True)
        self.history = History(column, shape, views)
        self.column, self.width, self.is_reward = column, self.history.width, column == "rewards"
        self.arrives = is_observation(column) or self.is_reward
        self.size = (self.history.depth - self.is_reward) * self.width
        self.pads = self.size > 0 and not self.history.starts_at_zero

    def timeline(self, past: Tensor, started: Tensor, columns: dict[str, Tensor]) -> Tensor:
        newest = past
        if self.arrives:
            newest = columns[self.column].reshape(-1, self.width).to(past.dtype)
        if self.is_reward:
            newest = torch.where(started, newest, self.history.initial[:, :1])
        if self.pads:
            past = torch.where(started, past, self.history.before_episode(newest)[:, : self.size])
        if not self.arrives:
            return past
        return torch.cat([past, newest], 1) if self.size > 0 else newest

    def keep(self, timeline: Tensor, made: dict[str, Tensor]) -> list[Tensor]:
        parts: list[Tensor] = []
        if self.size > (0 if self.arrives else self.width):
            parts.append(timeline[:, self.width :])
        if not self.arrives:
            parts.append(made[self.column].reshape(-1, self.width).to(timeline.dtype))
        return parts


class Memory(nn.Module):
    """All tracks side by side, then a started flag if any track must know that an episode is new."""

    __constants__ = ("flagged", "whole")

    def __init__(self, views: Mapping[str, View], shapes: Mapping[str, Sequence[int]]) -> None:
        """`shapes` gives one step of each column that the step itself supplies."""
        super().__init__()
        by_column: dict[str, dict[str, View]] = {}
        for name, view in views.items():
            by_column.setdefault(view.data_col or name, {})[name] = view
        tracks = [
            Track(column, shapes.get(column, next(iter(group.values())).shape), group)
            for column, group in by_column.items()
        ]
        self.tracks: Any = nn.ModuleList(tracks)  # ModuleList does not carry the type of its items.
        self.reads_reward = any(track.is_reward for track in tracks)
        self.flagged = self.reads_reward or any(track.pads for track in tracks)
        self.slot_names = [track.column for track in tracks if track.size] + ["started"] * self.flagged
        self.sizes = [track.size for track in tracks if track.size] + [1] * self.flagged
        self.whole = len(self.sizes) == 1

    def slots(self) -> tuple[StateSlot, ...]:
        return tuple(
            StateSlot(name=name, start=sum(self.sizes[:index]), size=self.sizes[index])
            for index, name in enumerate(self.slot_names)
        )

    def present(self, columns: dict[str, Tensor]) -> dict[str, Tensor]:
        """The views of a memory that keeps nothing, such as a stack of one frame."""
        views: dict[str, Tensor] = {}
        for track in self.tracks:
            views.update(track.history.select(columns[track.column].reshape(-1, track.width)))
        return views

    def read(self, state: Tensor, columns: dict[str, Tensor]) -> tuple[dict[str, Tensor], list[Tensor]]:
        """The views for this step, and what `write` needs of the old state."""
        parts = [state] if self.whole else list(state.split(self.sizes, 1))
        started = parts[-1] > 0.5 if self.flagged else state
        views: dict[str, Tensor] = {}
        timelines: list[Tensor] = []
        slot = 0
        for track in self.tracks:
            timeline = track.timeline(parts[slot] if track.size > 0 else state, started, columns)
            slot += int(track.size > 0)
            views.update(track.history.select(timeline))
            timelines.append(timeline)
        timelines.append(parts[-1])
        return views, timelines

    def write(self, timelines: list[Tensor], made: dict[str, Tensor]) -> Tensor:
        parts: list[Tensor] = []
        for index, track in enumerate(self.tracks):
            parts += track.keep(timelines[index], made)
        if self.flagged:
            parts.append(timelines[-1].clamp(1.0, 1.0))  # Ones in one operator, with no shape arithmetic.
        return join(parts)
