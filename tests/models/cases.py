"""Small policies of every family, which between them cover each kind of space and each switch in the blocks."""

from typing import NamedTuple

import numpy as np
import torch
from gymnasium import spaces

from policyport import build_policy

VECTOR = spaces.Box(-np.inf, np.inf, (5,))
MATRIX = spaces.Box(-np.inf, np.inf, (2, 3))
HWC = spaces.Box(0, 255, (20, 24, 3), np.uint8)
CHW = spaces.Box(0, 255, (2, 36, 40), np.uint8)
GREY = spaces.Box(0, 255, (12, 14), np.uint8)
MIXED = spaces.Dict(
    [("z", VECTOR), ("cell", spaces.Discrete(4, start=1)), ("bits", spaces.MultiBinary(3)), ("grid", MATRIX)]
)
MOTORS = spaces.Box(np.float32([-2, 0, -1]), np.float32([2, 1, 3]))
BUTTONS = spaces.Discrete(4)
DIALS = spaces.MultiDiscrete([3, 2, 4])
BITS = spaces.MultiBinary(3)
SKILLS = spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 5, (2,)), spaces.Box(-1, 1, (1,)), spaces.Box(-3, 1, (3,))])

SMALL = {"hidden_sizes": [16, 12]}
SMALL_LSTM = {"fcnet_hiddens": [16], "lstm_cell_size": 8}
FEEDBACK = SMALL_LSTM | {"lstm_use_prev_action": True, "lstm_use_prev_reward": True}
SMALL_CNN = {"type": "cnn", "kernels": [4, 3], "strides": [2, 1], "filters": [4, 6]}
SMALL_CONV = {"channels": [4, 6], "kernel_sizes": [3, 3], "strides": [2, 2], "hidden_sizes": 16}


class Case(NamedTuple):
    family: str
    observations: spaces.Space
    actions: spaces.Space | None
    options: dict
    # Which of "sample", "mask" and "outputs" its export uses.
    switches: str = ""

    def __str__(self):
        return "-".join([self.family, type(self.actions).__name__, *self.switches.split()])

    def build(self):
        return scrambled(build_policy(self.family, self.observations, self.actions, seed=0, **self.options)).eval()


CASES = [
    Case("actor_critic_shared", HWC, BITS, {}, "sample mask outputs"),
    Case("actor_critic_shared", MIXED, MOTORS, {"backbone.normalization": "layer", "input_block": "normalize"}),
    Case("actor_critic_separate", spaces.Discrete(6), DIALS, {"policy_backbone.normalization": "batch1d"}, "outputs"),
    Case("actor_critic_recurrent", CHW, MOTORS, {"backbone": {"rnn_type": "gru", "cnn_output_dim": 8}}, "sample"),
    Case("gaussian_mlp", MATRIX, MOTORS, {"normalize_observation": True}, "sample outputs"),
    Case(
        "gaussian_selective",
        VECTOR,
        MOTORS,
        {"policy_inputs_indices": [4, 0, 2], "min_std": 0.2, "policy_hidden_sizes": [], "value_hidden_sizes": 8},
        "sample",
    ),
    Case("gaussian_lstm", VECTOR, MOTORS, SMALL | {"lstm_size": 8, "normalize_observation": True}, "sample"),
    Case("categorical_lstm", DIALS, DIALS, SMALL | {"lstm_size": 8}, "mask outputs"),
    Case("constrained_gaussian", VECTOR, MOTORS, SMALL | {"lstm_size": 12}, "outputs"),
    Case("categorical_conv", HWC, BUTTONS, SMALL_CONV | {"normalize_conv_out": True, "use_maxpool": True}, "outputs"),
    Case("option_critic", VECTOR, MOTORS, SMALL),
    Case("option_critic_towers", VECTOR, MOTORS, {"use_interest": True, "use_diversity": True}, "sample outputs"),
    Case("rnd_bonus", GREY, None, SMALL_CONV | {"extractor": "conv"}),
    Case("reinforce_mlp", BITS, spaces.Discrete(3, start=-1), {"layers": [16, 8], "first_activation": False}, "sample"),
    Case("actor_critic_mlp", VECTOR, MOTORS, {"policy_layers": 16, "value_layers": 8}, "sample outputs"),
    Case("mlp_scorer", MIXED, None, SMALL),
    Case("dqn", HWC, BUTTONS, {"representation": SMALL_CNN | {"normalize": "GroupNorm"}}, "sample mask"),
    Case("dueling_dqn", VECTOR, BUTTONS, {"normalize": "BatchNorm"}, "outputs"),
    Case("noisy_dqn", GREY, BUTTONS, {"representation": SMALL_CNN | {"normalize": "LayerNorm"}}),
    Case("c51", VECTOR, BUTTONS, {"atom_num": 7, "v_min": -3, "v_max": 5}, "mask outputs"),
    Case("qr_dqn", VECTOR, BUTTONS, {"quantile_num": 5, "normalize": "LayerNorm"}, "outputs"),
    Case("ddpg", HWC, MOTORS, {"representation": SMALL_CNN | {"normalize": "BatchNorm"}, "actor_hidden_size": 8}),
    Case("td3", VECTOR, MOTORS, {"actor_hidden_size": 16, "critic_hidden_size": 16}, "sample outputs"),
    Case("pdqn", VECTOR, SKILLS, {}, "sample mask"),
    Case("mpdqn", VECTOR, SKILLS, {"normalize": "BatchNorm"}, "outputs"),
    Case("spdqn", MATRIX, SKILLS, {"qnetwork_hidden_size": [12, 8]}),
    Case("drqn", VECTOR, BUTTONS, {"recurrent_layer_N": 2, "recurrent_hidden_size": 8, "dropout": 0.5}, "outputs"),
    Case("lstm_wrapper", VECTOR, BUTTONS, FEEDBACK, "sample mask"),
    Case("lstm_wrapper", MATRIX, BITS, FEEDBACK),
    Case("fc_lstm", VECTOR, MOTORS, {"lstm_state_size": 8}, "sample outputs"),
    Case("frame_stack", MIXED, MOTORS, {"num_frames": 4}),
    Case("frame_stack_full", VECTOR, BUTTONS, {"value_from": "first"}, "outputs"),
    Case("frame_stack_full", MATRIX, BUTTONS, {"num_frames": 1}),
    Case("recurrent_sac", VECTOR, MOTORS, {"policy_model_config": FEEDBACK, "q_model_config": SMALL_LSTM}, "sample"),
    Case("recurrent_sac", VECTOR, BUTTONS, {"policy_model_config": SMALL_LSTM, "q_model_config": FEEDBACK}),
]


@torch.no_grad()
def scrambled(policy):
    """Fresh weights hide faults: biases are zero, moments are neutral and some heads are nearly silent."""
    generator = torch.Generator().manual_seed(1)
    for name, weight in policy.network.state_dict().items():
        if name.endswith("var"):
            weight.uniform_(0.5, 2.0, generator=generator)
        elif weight.is_floating_point() and not name.endswith(("count", "supports")):
            spread = weight[0].numel() ** -0.5 if weight.dim() > 1 else 0.2
            weight += spread * torch.randn(weight.shape, generator=generator)
    return policy


def draw_inputs(policy, batch, rng):
    """A value for each input port but `state`."""
    inputs = {}
    for port in policy.input_ports():
        space = policy.observation_space
        shape, space = (batch, *port.shape), space.spaces.get(port.name[4:]) if space.type == "dict" else space
        if port.dtype == "int64":
            first, count = getattr(space, "start", 0), getattr(space, "n", getattr(space, "nvec", 2))
            inputs[port.name] = first + rng.integers(count, size=shape)
        elif port.dtype == "uint8":
            inputs[port.name] = rng.integers(256, size=shape, dtype=np.uint8)
        elif port.name == "mask":
            inputs["mask"] = rng.random(shape) < 0.6
            inputs["mask"][:, np.cumsum(policy.step.head.choices) - 1] = True
        elif port.name != "state":
            inputs[port.name] = rng.standard_normal(shape, np.float32)
    return inputs


def eager(policy):
    """The policy as a function on arrays, like a runner's `run`."""

    @torch.no_grad()
    def run(inputs):
        made = policy({name: torch.from_numpy(value) for name, value in inputs.items()})
        return {name: made[name].numpy() for name in policy.output_names()}

    return run


def roll(policy, run, steps, batch):
    """Each step's inputs and outputs. The inputs are the same on every call, and memory is `run`'s own."""
    rng, history = np.random.default_rng(batch), []
    state = {port.name: port.zeros(batch) for port in policy.input_ports() if port.name == "state"}
    for _ in range(steps):
        inputs = draw_inputs(policy, batch, rng)
        outputs = run(inputs | state)
        history.append((inputs, outputs))
        goes_on = rng.random((batch, 1)) > 0.2
        state = {"state": outputs["next_state"] * goes_on} if state else {}
    return history
