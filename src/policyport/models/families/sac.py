"""RLlib's recurrent soft actor-critic (Haarnoja et al., 2018): a policy and one or two Q-networks, each an LSTM."""

import math
from collections.abc import Iterator
from itertools import chain

import torch
from torch import Tensor, nn

from policyport.contract.actions import ActionRule
from policyport.contract.errors import InputError
from policyport.models.blocks.distributions import Categorical, Gaussian, SquashedGaussian
from policyport.models.blocks.stacks import Linear
from policyport.models.families.rllib import LstmBody, LstmPolicy, lstm_views, wrapper_init
from policyport.models.options import rllib


class QNet(nn.Module):
    """`q` is [B, T, A] for a Discrete space. For a Box it is [B, T, 1], at the given action."""

    __constants__ = ("continuous",)

    def __init__(self, options: rllib.RecurrentSac) -> None:
        super().__init__()
        space, config = options.action_space, options.q_model_config
        self.continuous = space.type == "box"
        self.body = LstmBody(math.prod(options.observation_shape) + space.width * self.continuous, space, config)
        self.head = Linear(config.lstm_cell_size, 1 if self.continuous else space.width)
        wrapper_init(self.body, self.head)
        self.key_map = {"body": "", "head": "_logits_branch._model.0"}

    def forward(
        self,
        obs: Tensor,
        h: Tensor | None = None,
        c: Tensor | None = None,
        prev_action: Tensor | None = None,
        prev_reward: Tensor | None = None,
        action: Tensor | None = None,
    ) -> dict[str, Tensor]:
        if self.continuous:
            if action is None:
                raise ValueError("The Q-value of a continuous action needs that action.")
            obs = torch.cat([obs.flatten(2), action], 2)
        y, made = self.body(obs, h, c, prev_action, prev_reward)
        made["q"] = self.head(y)
        return made


class RecurrentSac(LstmPolicy):
    """Calling it runs the policy; call `q_net` and `twin_q_net` the same way. Deployed, only the policy has state."""

    def __init__(self, options: rllib.RecurrentSac) -> None:
        super().__init__(options, options.policy_model_config, for_sac=True)
        space = options.action_space
        self.continuous = space.type == "box"
        wrapper_init(self.body, self.head)
        self.q_net, self.twin_q_net = QNet(options), QNet(options) if options.twin_q else None
        self.log_alpha = nn.Parameter(torch.tensor([math.log(options.initial_alpha)]))
        entropy = options.target_entropy
        if not isinstance(entropy, float):
            entropy = -float(space.width) if self.continuous else 0.98 * math.log(space.width)
        self.target_entropy = nn.Buffer(torch.tensor([entropy]))
        self.low, self.high = (nn.Buffer(torch.tensor(x).float(), persistent=False) for x in space.box().bounds())
        if self.continuous:
            self.rule = ActionRule(squash=True, rescale=True, feedback="ready")
        self.history = lstm_views(space, options.policy_model_config, options.q_model_config)
        self.key_map = {"body": "action_model", "head": "action_model._logits_branch._model.0"}
        self.unused_keys = tuple(f"{net}._value_branch" for net in ("action_model", "q_net", "twin_q_net"))

    def distribution(self, outputs: dict[str, Tensor]) -> Categorical | Gaussian | SquashedGaussian:
        if self.continuous:
            return SquashedGaussian(Gaussian(outputs["mu"], outputs["log_std"]), self.low, self.high)
        return super().distribution(outputs)

    def initial_state(self, batch: int) -> list[Tensor]:
        """Zeros for h and c of the policy, the Q-network and its twin, in that order."""
        sizes = [body.lstm.hidden_size for body in self._bodies().values()]
        return [self.log_alpha.new_zeros(batch, size) for size in sizes for _ in "hc"]

    def select_state(self, state: list[Tensor], net: str) -> list[Tensor]:
        """h and c of "policy", "q" or "twin_q"."""
        nets = list(self._bodies())
        if net not in nets:
            raise InputError(f"This model has no net {net!r}. Use one of: {', '.join(nets)}.")
        return state[2 * nets.index(net) :][:2]

    def policy_parameters(self) -> Iterator[nn.Parameter]:
        return chain(self.body.parameters(), self.head.parameters())

    def q_parameters(self) -> Iterator[nn.Parameter]:
        return chain.from_iterable(net.parameters() for net in (self.q_net, self.twin_q_net) if net is not None)

    def _bodies(self) -> dict[str, LstmBody]:
        twin = {} if self.twin_q_net is None else {"twin_q": self.twin_q_net.body}
        return {"policy": self.body, "q": self.q_net.body} | twin
