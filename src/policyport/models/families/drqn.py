"""XuanCe's deep recurrent Q-network (Hausknecht and Stone, 2015)."""

from torch import Tensor, nn

from policyport.contract.actions import ActionRule
from policyport.models.blocks.recurrent import Recurrent
from policyport.models.blocks.representations import Representation, initialize
from policyport.models.blocks.stacks import Linear
from policyport.models.families.base import WithTargets, frozen_copy
from policyport.models.options import xuance
from policyport.models.step.views import recurrent_views


class RecurrentHead(nn.Module):
    def __init__(self, inputs: int, options: xuance.Drqn) -> None:
        super().__init__()
        size = options.recurrent_hidden_size
        self.rnn_layer = Recurrent(options.rnn.lower(), inputs, size, options.recurrent_layer_N, options.dropout)
        self.output = Linear(size, options.action_space.width)
        self.key_map = {"output": "model.0"}
        initialize(self.rnn_layer, options)

    def forward(self, features: Tensor, h: Tensor | None, c: Tensor | None) -> dict[str, Tensor]:
        y, state = self.rnn_layer.unroll(features.transpose(0, 1), self.rnn_layer.pack(h, c))
        made = self.rnn_layer.unpack(state)
        made["features"], made["q"] = features, self.output(y.transpose(0, 1))
        return made


class Drqn(WithTargets):
    """Observations are [B, T, ...] and `q` is [B, T, A]. `h`, and an LSTM's `c`, are [layers, B, H]."""

    def __init__(self, options: xuance.Drqn) -> None:
        super().__init__()
        self.representation = Representation(options)
        self.head = RecurrentHead(self.representation.width, options)
        self.target_representation, self.target_head = frozen_copy(self.representation), frozen_copy(self.head)
        self.rule = ActionRule(sampling="epsilon_greedy", epsilon=options.epsilon)
        self.history = recurrent_views(self.head.rnn_layer.state_size)
        self.output_names = ("q", "value", "features")
        self.key_map = {"head": "eval_Qhead", "target_head": "target_Qhead"}

    def forward(self, obs: Tensor, h: Tensor | None = None, c: Tensor | None = None) -> dict[str, Tensor]:
        """`action` [B] is for the last step."""
        made = self.head(self.representation(obs.flatten(0, 1)).unflatten(0, obs.shape[:2]), h, c)
        made["action"] = made["q"][:, -1].argmax(1)
        return made

    def target(self, obs: Tensor, h: Tensor | None = None, c: Tensor | None = None) -> dict[str, Tensor]:
        """`action` [B, T] is for every step."""
        made = self.target_head(self.target_representation(obs.flatten(0, 1)).unflatten(0, obs.shape[:2]), h, c)
        return made | {"action": made["q"].argmax(2)}

    def act(self, inputs: dict[str, Tensor], extras: bool) -> dict[str, Tensor]:
        features = self.representation(inputs["obs"])
        y, state = self.head.rnn_layer(features, inputs["state_in_0"])
        q = self.head.output(y)
        made = {"scores": q, "state_out_0": state}
        if extras:
            made["q"], made["value"], made["features"] = q, q.amax(1), features
        return made

    def init_hidden(self, batch: int) -> dict[str, Tensor]:
        core = self.head.rnn_layer
        return core.unpack(self.head.output.weight.new_zeros(batch, core.state_size))

    def init_hidden_item(self, state: dict[str, Tensor], index: int) -> dict[str, Tensor]:
        """A copy of `h` and any `c`, with one batch row zeroed."""
        cleared: dict[str, Tensor] = {name: state[name].clone() for name in ("h", "c") if name in state}
        for part in cleared.values():
            part[:, index] = 0
        return cleared
