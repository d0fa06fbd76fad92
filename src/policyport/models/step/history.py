"""The one place that turns views into values, for acting and for training batches alike."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from policyport.contract.errors import InputError
from policyport.models.step.views import View, is_observation


def join(parts: list[Tensor]) -> Tensor:
    """Concatenate features, leaving no operator in the graph for a single part."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


class History(nn.Module):
    """One column and the views on it.

    A timeline is [rows, steps * width]: the column's flat values from `depth` steps ago onwards.
    """

    __constants__ = ("repeats_first",)

    def __init__(self, column: str, shape: Sequence[int], views: Mapping[str, View]) -> None:
        super().__init__()
        self.column, self.width = column, math.prod(shape)
        offsets = [view.offsets() for view in views.values()]
        self.depth = max(0, -min(map(min, offsets)))
        self.names = list(views)
        self.spans = [self._spans(each) for each in offsets]
        self.shapes = [[-1, *([len(each)] if len(each) > 1 else []), *shape] for each in offsets]

        into_past = [view for view in views.values() if min(view.offsets()) < 0]
        may_repeat = is_observation(column)
        starts = {(may_repeat and x.obs_padding == "repeat", tuple(x.initial or ())) for x in into_past}
        if len(starts) > 1:
            raise InputError(f"The views on {column!r} pad the start of an episode differently. Make them agree.")
        self.repeats_first, initial = next(iter(starts), (False, ()))
        self.starts_at_zero = not self.repeats_first and not any(initial)
        values = torch.tensor(initial, dtype=torch.float32) if initial else torch.zeros(self.width)
        self.initial = nn.Buffer(values.repeat(self.depth)[None], persistent=False)

    def _spans(self, offsets: list[int]) -> list[tuple[int, int]]:
        """The runs of timeline columns that hold these offsets, neighbours merged."""
        spans: list[tuple[int, int]] = []
        for offset in offsets:
            start = (self.depth + offset) * self.width
            merged = spans.pop()[0] if spans and spans[-1][1] == start else start
            spans.append((merged, start + self.width))
        return spans

    def before_episode(self, first: Tensor) -> Tensor:
        """The `depth` steps before an episode whose first value is `first` [rows, width]. Rows may broadcast."""
        return join([first] * self.depth) if self.repeats_first else self.initial

    def select(self, timeline: Tensor) -> dict[str, Tensor]:
        views: dict[str, Tensor] = {}
        for index, name in enumerate(self.names):
            parts = [timeline[:, start:stop] for start, stop in self.spans[index]]
            views[name] = join(parts).reshape(self.shapes[index])
        return views
