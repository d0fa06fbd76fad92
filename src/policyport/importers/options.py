"""What a user can tell an importer about a source that does not say it itself."""

from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError, field_validator

from policyport.contract import spaces
from policyport.contract.errors import InputError
from policyport.contract.record import Record, first_problem

MAX_FRAME_STACK = 1024


class ImportOptions(Record):
    """None means not given. Each importer lists the options that it reads, and any other is an error."""

    # What reports and suite folders call the policy.
    name: Annotated[str, Field(min_length=1)] | None = None
    activation: str | None = None
    # Keep this many observations in `state`, so that the caller passes only the newest.
    frame_stack: Annotated[int, Field(ge=1, le=MAX_FRAME_STACK, strict=True)] | None = None
    # How frames were stacked, where the source does not say.
    frame_order: Literal["oldest_first", "newest_first"] | None = None
    frame_padding: Literal["zeros", "repeat"] | None = None
    frame_axis: Literal["first", "last"] | None = None
    # Take images as [height, width, channels], and transpose them inside the step.
    channels_last: bool | None = None
    # A Path to the statistics, a live VecNormalize, or False for none (which users may write as "none").
    normalizer: Any = None
    # The run's configuration file, where it is not beside the checkpoint.
    config: Path | None = None
    observation_space: spaces.Space | None = None
    action_space: spaces.Space | None = None
    # A gymnasium environment or its id. It supplies the two spaces.
    env: Any = None
    # The algorithm or family, where the file does not name it.
    algorithm: str | None = None
    # The method of a live module that maps observations to actions.
    method: str | None = None
    # Settings that only one importer knows.
    options: dict[str, Any] | None = None

    @field_validator("normalizer")
    @classmethod
    def _path_or_none(cls, value: Any) -> Any:
        if isinstance(value, str):
            return False if value.lower() == "none" else Path(value)
        return value

    @classmethod
    def parse(cls, given: dict[str, Any]) -> "ImportOptions":
        unknown = sorted(set(given) - set(cls.model_fields))
        if unknown:
            raise InputError(f"Unknown option {unknown[0]!r}. The options are: {', '.join(cls.model_fields)}.")
        given = {name: value for name, value in given.items() if value is not None}
        given |= {name: spaces.as_space(value) for name, value in given.items() if name.endswith("_space")}
        try:
            return cls(**given)
        except ValidationError as error:
            raise InputError(f"Cannot use the option {first_problem(error)}.") from error

    def refuse_others(self, applicable: Collection[str], source: str) -> None:
        for name in type(self).model_fields:
            if name != "name" and name not in applicable and getattr(self, name) not in (None, {}):
                offer = f" It takes: {', '.join(applicable)}." if applicable else ""
                raise InputError(f"The option {name!r} does not apply to {source}, so drop it.{offer}")

    def given_spaces(self) -> tuple[spaces.Space | None, spaces.Space | None]:
        """The observation and action spaces: as given, or else those of `env`."""
        observations, actions = (None, None) if self.env is None else env_spaces(self.env)
        return self.observation_space or observations, self.action_space or actions


def env_spaces(env: Any) -> tuple[spaces.Space, spaces.Space]:
    """The spaces of one environment, given an id, an environment or a vector of them."""
    if isinstance(env, str):
        import gymnasium

        try:
            made = gymnasium.make(env)
        except (gymnasium.error.Error, ImportError) as error:
            raise InputError(f"Cannot make the environment {env!r}: {error} Give its spaces instead.") from error
        with made:
            return env_spaces(made)
    prefix = "single_" if hasattr(env, "single_observation_space") else ""
    observations, actions = (getattr(env, f"{prefix}{side}_space", None) for side in ("observation", "action"))
    if observations is None or actions is None:
        raise InputError(f"env is a {type(env).__name__}, which has no spaces. Pass a gymnasium environment or id.")
    return spaces.as_space(observations), spaces.as_space(actions)
