"""Small policy-gradient networks, and an MLP that scores its inputs. Their losses are in training.losses."""

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from policyport.contract.errors import InputError
from policyport.models.blocks import initializers
from policyport.models.blocks.actions import choices_of, mean_rule, policy_outputs
from policyport.models.blocks.distributions import Categorical, Gaussian
from policyport.models.blocks.layers import ToFloat
from policyport.models.blocks.stacks import dense, then
from policyport.models.families.base import FamilyNetwork
from policyport.models.options import small

FIXED_STD = 0.01


class Mlp(nn.Module):
    """ReLU between layers, but for the first one as upstream has it."""

    def __init__(self, inputs: int, hidden: Sequence[int], outputs: int, first_activation: bool) -> None:
        super().__init__()
        self.model = dense(inputs, hidden, then("relu"), outputs)
        self.key_map = {f"model.{2 * j}": f"model.{2 * j - 1}" for j in range(1, len(hidden) + 1)}
        if not first_activation:
            self.drop_first_activation()

    def drop_first_activation(self) -> None:
        self.model, self.key_map = nn.Sequential(self.model[0], *list(self.model)[2:]), {}

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x)


class PolicyGradient(FamilyNetwork):
    """Softmax for choices. For a Box, a tanh mean with a fixed standard deviation."""

    def __init__(self, options: small.PolicyGradient, layers: Sequence[int]) -> None:
        super().__init__()
        space, self.rank, self.cast = options.action_space, len(options.observation_shape), ToFloat()
        width, first_activation = math.prod(options.observation_shape), options.first_activation is not False
        self.policy_model = Mlp(width, layers, space.width, first_activation)
        self.value_model = None
        if isinstance(options, small.ActorCriticMlp):
            self.value_model = Mlp(width, options.value_layers, 1, first_activation)
        self.choices = choices_of(space)
        self.log_std = nn.Buffer(torch.tensor([math.log(FIXED_STD)]), persistent=False)
        self.output_names = ("value",) * (self.value_model is not None) + policy_outputs(space)
        if self.choices is None:
            self.rule = mean_rule("tanh", options.rescale_actions)

    def forward(self, obs: Tensor) -> dict[str, Tensor]:
        """As upstream, `value` is [B, 1] here. The exported one is [B], like every family's."""
        made = self.act({"obs": obs}, True)
        if self.value_model is not None:
            made["value"] = made["value"].unsqueeze(-1)
        return made

    def act(self, inputs: dict[str, Tensor], extras: bool) -> dict[str, Tensor]:
        x = self.cast(inputs["obs"]).flatten(-self.rank)
        scores = self.policy_model(x)
        made = {"scores": scores}
        if self.choices is None:
            made["log_std"] = self.log_std
        if extras:
            if self.choices is None:
                made["mu"], made["log_std"] = scores.tanh(), self.log_std.expand_as(scores)
            else:
                made.update(self.choices.outputs(scores))
            if self.value_model is not None:
                made["value"] = self.value_model(x).squeeze(-1)
        return made

    def distribution(self, outputs: dict[str, Tensor]) -> Categorical | Gaussian:
        if self.choices is None:
            return Gaussian(outputs["mu"], outputs["log_std"])
        return self.choices.distribution(self.choices(outputs["logits"]))

    @contextmanager
    def adapted_to(self, keys: Collection[str]) -> Iterator[None]:
        """Weights at position 1 were trained without a ReLU there. That decides `first_activation` if it is open."""
        recipe, lacks_relu = self.recipe, any(key.endswith("model.1.weight") for key in keys)
        if recipe is None or recipe[1]["first_activation"] is not None or not lacks_relu:
            yield
            return
        before = {mlp: (mlp.model, mlp.key_map) for mlp in self.children() if isinstance(mlp, Mlp)}
        for mlp in before:
            mlp.drop_first_activation()
        try:
            yield
        except InputError:
            for mlp, form in before.items():
                mlp.model, mlp.key_map = form
            raise
        self.recipe = recipe[0], recipe[1] | {"first_activation": False}


class ReinforceMlp(PolicyGradient):
    def __init__(self, options: small.ReinforceMlp) -> None:
        super().__init__(options, options.layers)
        self.key_map = {"policy_model": ""}


class ActorCriticMlp(PolicyGradient):
    def __init__(self, options: small.ActorCriticMlp) -> None:
        super().__init__(options, options.policy_layers)


class MlpScorer(FamilyNetwork):
    """Scores its inputs side by side, as a discriminator does. A single score has no last axis."""

    __constants__ = ("single",)

    def __init__(self, options: small.MlpScorer) -> None:
        super().__init__()
        self.mlp = dense(options.input_dims, options.hidden_sizes, then("relu"), options.output_dims)
        self.single, self.key_map = options.output_dims == 1, {"mlp": "mlp.net"}
        initializers.xavier_uniform(self)

    def forward(self, inputs: list[Tensor]) -> dict[str, Tensor]:
        return self._score(torch.cat(inputs, -1))

    def act(self, inputs: dict[str, Tensor], extras: bool) -> dict[str, Tensor]:
        return self._score(inputs["obs"])

    def _score(self, x: Tensor) -> dict[str, Tensor]:
        return {"score": self.mlp(x).squeeze(-1) if self.single else self.mlp(x)}

    def plain_outputs(self) -> tuple[str, ...]:
        return ("score",)
