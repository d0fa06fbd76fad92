"""Frame stacks of checkpoints and files that do not record how their environment stacked."""

from dataclasses import dataclass

from policyport.contract.errors import InputError
from policyport.contract.manifest import Setting

ORDERS = ("oldest_first", "newest_first")
PADDINGS = ("zeros", "repeat")


@dataclass(frozen=True)
class FrameStack:
    """`count` whole observations, one after another along the first axis."""

    count: int
    newest_first: bool
    # Before an episode, frames repeat its first observation. Otherwise they are zero.
    repeats_first: bool

    @classmethod
    def from_options(cls, count: int | None, order: str | None, padding: str | None) -> "FrameStack | None":
        if count in (None, 1):
            return None
        if count is None or order not in ORDERS or padding not in PADDINGS:
            raise InputError(
                "This source does not record how frames were stacked, and projects differ. With frame_stack, give "
                f"frame_order ({' or '.join(ORDERS)}) and frame_padding ({' or '.join(PADDINGS)}: what stands in "
                "for the frames before an episode). A history kept per observation term, as in Isaac Lab, is not "
                "a stack of whole frames: leave it to the caller."
            )
        return cls(count, order == "newest_first", padding == "repeat")

    def frame_shape(self, stacked: tuple[int, ...]) -> tuple[int, ...]:
        if not stacked or stacked[0] % self.count:
            raise InputError(
                f"The policy reads observations of shape {list(stacked)}, whose first axis does not divide into "
                f"{self.count} frames. Set frame_stack to the count used in training."
            )
        return stacked[1:] if stacked[0] == self.count and stacked[1:] else (stacked[0] // self.count, *stacked[1:])

    def setting(self) -> Setting:
        value = f"{self.count}, {ORDERS[self.newest_first]}, {PADDINGS[self.repeats_first]}"
        return Setting(name="frame_stack", value=value, origin="option")
