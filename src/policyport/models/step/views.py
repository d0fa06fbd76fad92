"""Views: the history that a model declares, in the terms of RLlib's trajectory view API."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal

from policyport.contract.errors import InputError

MAX_OFFSET = 100_000


@dataclass(frozen=True)
class View:
    """At step t, the column `data_col` at t + d for each offset d of `shift`.

    Columns are `obs` (or `obs.<key>`), `actions`, `rewards`, and whatever `Network.act` returns, such as
    `state_out_0`. Several offsets add an axis after the batch axis; a single offset adds none.
    """

    # None means the view's own name.
    data_col: str | None = None
    # An integer, a list in the order wanted, or "a:b" or "a:b:step" with b included.
    shift: int | Sequence[int] | str = 0
    # One step of the column. The step finds it by itself for observations, actions and rewards.
    shape: Sequence[int] = ()
    batch_repeat_value: int = 1
    used_for_compute_actions: bool = True
    used_for_training: bool = True
    # Before the episode, observations repeat the first one or are zero.
    obs_padding: Literal["repeat", "zeros"] = "repeat"
    # Before the episode, any other column holds these values, flat. None means zeros.
    initial: Sequence[float] | None = None
    # The column's type in training batches, for as long as an episode has recorded none of its values.
    dtype: str = "float32"

    @classmethod
    def of(cls, **requirement: Any) -> "View":
        """From the arguments of RLlib's ViewRequirement, where `space` gives the shape and the type."""
        if "data_rel_pos" in requirement:
            requirement.setdefault("shift", requirement.pop("data_rel_pos"))
        if (space := requirement.pop("space", None)) is not None:
            requirement |= {"shape": tuple(space.shape), "dtype": str(space.dtype)}
        allowed = [field.name for field in fields(cls)]
        if unknown := requirement.keys() - allowed:
            raise InputError(f"A view has no {', '.join(sorted(unknown))}. It takes: space, {', '.join(allowed)}.")
        return cls(**requirement)

    def __post_init__(self) -> None:
        if self.obs_padding not in ("repeat", "zeros"):
            raise InputError(f"Unknown obs_padding {self.obs_padding!r}. Use 'repeat' or 'zeros'.")
        if self.batch_repeat_value < 1:
            raise InputError(f"batch_repeat_value is {self.batch_repeat_value}. Use 1 or more.")
        self.offsets()

    def offsets(self) -> list[int]:
        shift = self.shift
        offsets = _parse_range(shift) if isinstance(shift, str) else [shift] if isinstance(shift, int) else shift
        if not 0 < len(offsets) <= MAX_OFFSET or max(map(abs, offsets)) > MAX_OFFSET:
            raise InputError(f"The shift {shift!r} must name at least one step, within {MAX_OFFSET} of now.")
        return list(offsets)

    def check_for_acting(self, name: str, deployed: bool = False) -> None:
        """While acting, the newest observation exists, and every other column only up to the step before.

        A view at the default shift of 0 is usual in training, and reads zeros then. A `deployed` step refuses
        it, since its network was trained on the real values.
        """
        column = self.data_col or name
        newest = -1 if deployed and not is_observation(column) else 0
        if max(self.offsets()) > newest:
            raise InputError(
                f"The view {name!r} reads {column!r} at shift {self.shift!r}, which does not exist yet "
                f"while acting. Use shifts up to {newest}, or set used_for_compute_actions=False."
            )


def _parse_range(shift: str) -> range:
    try:
        first, last, *step = map(int, shift.split(":"))
        return range(first, last + 1, *step)
    except (ValueError, TypeError) as error:
        raise InputError(f"Cannot read the shift {shift!r}. Write it as '-3:0' or '-6:0:2'.") from error


def is_observation(column: str) -> bool:
    return column == "obs" or column.startswith("obs.")


def recurrent_views(*state_sizes: int, max_seq_len: int = 1) -> dict[str, View]:
    """For each state i: `act` reads `state_in_i` and returns `state_out_i`."""
    views = {}
    for index, size in enumerate(state_sizes):
        column = f"state_out_{index}"
        views[f"state_in_{index}"] = View(column, -1, (size,), batch_repeat_value=max_seq_len)
        views[column] = View(shape=(size,), used_for_compute_actions=False, used_for_training=False)
    return views
