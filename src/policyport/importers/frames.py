"""Frame stacks of checkpoints and files that do not record how their environment stacked."""

from dataclasses import dataclass

from policyport.contract.errors import InputError
from policyport.contract.manifest import Setting
from policyport.importers.options import ImportOptions


@dataclass(frozen=True)
class FrameStack:
    """`count` whole observations, one after another along the first axis."""

    count: int
    newest_first: bool
    # Before an episode, frames repeat its first observation. Otherwise they are zero.
    repeats_first: bool

    @classmethod
    def from_options(cls, options: ImportOptions) -> "FrameStack | None":
        count, given = options.frame_stack, [options.frame_order, options.frame_padding]
        if count == 1 or (count is None and not any(given)):
            return None
        if count is None or not all(given):
            raise InputError(
                "This source does not record how frames were stacked, and projects differ. Give --frame-stack with "
                "--frame-order (oldest_first or newest_first) and --frame-padding (zeros or repeat: what stands in "
                "for the frames before an episode). A history kept per observation term, as in Isaac Lab, is not "
                "a stack of whole frames: leave it to the caller."
            )
        return cls(count, options.frame_order == "newest_first", options.frame_padding == "repeat")

    def frame_shape(self, stacked: tuple[int, ...]) -> tuple[int, ...]:
        if not stacked or stacked[0] % self.count:
            raise InputError(
                f"The policy reads observations of shape {list(stacked)}, whose first axis does not divide into "
                f"{self.count} frames. Set frame_stack to the count used in training."
            )
        return stacked[1:] if stacked[0] == self.count and stacked[1:] else (stacked[0] // self.count, *stacked[1:])

    def stacked_shapes(self, frame: tuple[int, ...]) -> list[tuple[int, ...]]:
        """What a stack of these frames may look like: joined along their first axis, or along a new one."""
        return [(self.count * (frame or (1,))[0], *frame[1:]), (self.count, *frame)]

    def setting(self) -> Setting:
        order, padding = "newest" if self.newest_first else "oldest", "repeat" if self.repeats_first else "zeros"
        return Setting(name="frame_stack", value=f"{self.count}, {order}_first, {padding}", origin="option")
