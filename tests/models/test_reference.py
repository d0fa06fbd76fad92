"""Each family against recorded runs of its upstream class. This file needs only the package and pytest.

POLICYPORT_REFERENCE names the folder. A file's metadata says what it holds; its name means nothing.
"""

import json
import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

from policyport.models.catalogue import build_model
from policyport.models.step.views import View
from policyport.models.training.padding import pad_sequences
from policyport.models.training.trajectory import Trajectory, merge_views
from policyport.models.weights import load_upstream, upstream_names

FOLDER = Path(os.environ.get("POLICYPORT_REFERENCE") or Path(__file__).resolve().parents[2] / "../shared/reference")
FILES = sorted(FOLDER.glob("*.safetensors"))

pytestmark = pytest.mark.skipif(not FOLDER.is_dir(), reason=f"no reference vectors at {FOLDER}")


def under(prefix, tensors):
    return {key.removeprefix(prefix): value for key, value in tensors.items() if key.startswith(prefix)}


def some(inputs, *names):
    return {name: inputs[name] for name in names if name in inputs}


def updated(network):
    weights = network.state_dict()
    return {f"updated/{theirs}": weights[ours].clone() for ours, theirs in upstream_names(network).items()}


def vel(network, inputs):
    made = network.step(inputs["obs"], argmax_sampling=True)
    return vel_methods(network, inputs, made | {"value": network.value(inputs["obs"])})


def vel_recurrent(network, inputs):
    state, steps = inputs.get("state", network.zero_state(inputs["obs"].size(1))), []
    for obs in inputs["obs"]:
        steps.append(network.step(obs, state, argmax_sampling=True))
        state = steps[-1]["state"]
    made = {name: torch.stack([step[name] for step in steps]) for name in steps[0]}
    return vel_methods(network, inputs, made | {"state": state})


def vel_methods(network, inputs, made):
    made["entropy"] = network.entropy(made["params"])
    if "action" in inputs:
        made["logprob"] = network.logprob(inputs["action"], made["params"])
    if "other_params" in inputs:
        kl = network.kl_divergence(made["params"], inputs["other_params"])
        made["kl"] = kl if network.choices is None else kl[..., None]  # Upstream's categorical KL is [B, 1].
    network.update_obs_rms(inputs["obs"])
    return made | updated(network)


def rlpyt(network, inputs):
    made = network(inputs["obs"], **some(inputs, "prev_action", "prev_reward", "h", "c"))
    (network.update_conv_rms if "conv" in made else network.update_obs_rms)(inputs["obs"])
    return made | updated(network)


def rnd(network, inputs):
    network.update_norm = False
    made = network.compute_bonus(inputs["obs"]) | {"scaled_frozen": network.normalize_int_rew(inputs["rewards_a"])}
    network.update_norm = True
    made["bonus_updating"] = network.compute_bonus(inputs["obs"])["bonus"]
    made["scaled_a"] = network.normalize_int_rew(inputs["rewards_a"])
    made["scaled_b"] = network.normalize_int_rew(inputs["rewards_b"])
    return made | {"filter": network.reward_filter} | updated(network)


def policy_gradient(network, inputs):
    made = network(inputs["obs"])
    distribution = network.distribution(made)
    # Upstream does not sum a Box's log-probability over its elements.
    return made | {"logprob": (distribution.logprobs if "mu" in made else distribution.logprob)(inputs["action"])}


def scorer(network, inputs):
    return network([inputs[f"x{index}"] for index in range(len(inputs))])


def q_network(network, inputs):
    state = some(inputs, "h", "c")
    made = network(inputs["obs"], **state)
    made |= {f"target_{name}": value for name, value in network.target(inputs["obs"], **state).items()}
    if noise := under("noise/", inputs):
        ours = {theirs: key.removeprefix("head.") for key, theirs in upstream_names(network).items()}
        made["noisy_q"] = network(inputs["obs"], {ours[key]: value for key, value in noise.items()})["q"]
    return made


def after_soft_update(network, inputs):
    if "tau" in inputs:
        network.soft_update(inputs["tau"].item())
    return updated(network)


def ddpg(network, inputs):
    obs = inputs["obs"]
    made = {"q_action": network.q_action(obs, inputs["action"]), "q_policy": network.q_policy(obs)}
    return network(obs) | made | {"q_target": network.q_target(obs)} | after_soft_update(network, inputs)


def td3(network, inputs):
    obs = inputs["obs"]
    made = dict(zip(("q_action_a", "q_action_b"), network.q_action(obs, inputs["action"]), strict=True))
    made["q_policy"] = network.q_policy(obs)[:, None, None]  # Upstream's shape.
    made["q_target"] = network.q_target(obs, inputs["noise"])
    return network(obs) | made | after_soft_update(network, inputs)


def hybrid(network, inputs):
    obs, params = inputs["obs"], inputs["params"]
    made = {"q_eval": network.q_eval(obs, params), "q_target": network.q_target(obs, params)}
    made |= {"q_policy": network.q_policy(obs), "target_params": network.target_action(obs)}
    return network(obs) | made | after_soft_update(network, inputs)


def rllib_lstm(network, inputs):
    return network(inputs["obs"], **some(inputs, "h", "c", "prev_action", "prev_reward"))


def frame_stack(network, inputs):
    return network(**{name: inputs[name] for name in network.views()})


def sac(network, inputs):
    obs, previous = inputs["obs"], some(inputs, "prev_action", "prev_reward")
    state = [inputs.get(f"state_{index}", zeros) for index, zeros in enumerate(network.initial_state(len(obs)))]
    made = network(obs, *network.select_state(state, "policy"), **previous)
    made["action"], final = network.distribution(made).greedy(), [made["h"], made["c"]]
    for name, net in {"q": network.q_net, "twin_q": network.twin_q_net}.items():
        if net is not None:
            values = net(obs, *network.select_state(state, name), **previous, **some(inputs, "action"))
            made[name], final = values["q"], [*final, values["h"], values["c"]]
    return made | {f"state_{index}": part for index, part in enumerate(final)}


def trajectory_view(config, inputs):
    max_seq_len, initial = config.get("max_seq_len", 20), under("initial_state_", inputs)
    columns = {name: value for name, value in inputs.items() if not name.startswith("initial_state_")}
    declared = {}
    for name, fields in config["views"].items():
        declared[name] = View.of(**some(config, "obs_padding") | {k: v for k, v in fields.items() if k != "space"})
    views = merge_views(declared, None, [initial[str(index)] for index in range(len(initial))], max_seq_len)
    for name, view in views.items():
        # The recorded columns stand in for the views' spaces.
        if (column := columns.get(view.data_col or name)) is not None:
            views[name] = replace(view, shape=column.shape[1:], dtype=str(column.dtype).removeprefix("torch."))

    obs, actions, rewards = (columns.pop(name) for name in ("obs", "actions", "rewards"))
    trajectory, seen = Trajectory(views, obs[0], max_seq_len), []
    for t in range(len(actions)):
        seen.append(trajectory.inputs())
        trajectory.add(actions[t], rewards[t], obs[t + 1], **{name: column[t] for name, column in columns.items()})
    batch = trajectory.fragment()
    acting = {f"act/{name}": torch.cat([step[name] for step in seen]) for name in seen[0]}
    return acting | {f"train/{name}": value for name, value in batch.items()} | some(batch, "seq_lens")


def sequence_padding(config, inputs):
    views = {"state_in_0": View("state_out_0", config.get("state_shift", -1))}
    return pad_sequences(inputs, config["max_seq_len"], views)


WITHOUT_WEIGHTS = {"trajectory_view": trajectory_view, "sequence_padding": sequence_padding}
FAMILIES_BY_RUN = {
    vel: "actor_critic_shared actor_critic_separate",
    vel_recurrent: "actor_critic_recurrent",
    rlpyt: "gaussian_mlp gaussian_selective gaussian_lstm categorical_lstm constrained_gaussian categorical_conv "
    "option_critic option_critic_towers",
    rnd: "rnd_bonus",
    policy_gradient: "reinforce_mlp actor_critic_mlp",
    scorer: "mlp_scorer",
    q_network: "dqn dueling_dqn noisy_dqn c51 qr_dqn drqn",
    ddpg: "ddpg",
    td3: "td3",
    hybrid: "pdqn mpdqn spdqn",
    rllib_lstm: "lstm_wrapper fc_lstm",
    frame_stack: "frame_stack frame_stack_full",
    sac: "recurrent_sac",
}
RUNS = {family: run for run, families in FAMILIES_BY_RUN.items() for family in families.split()}


def read(path):
    with safe_open(path, "pt") as file:
        return file.metadata(), {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118


@torch.no_grad()
def compute(metadata, tensors):
    family, config, inputs = metadata["family"], json.loads(metadata["config"]), under("in/", tensors)
    if family in WITHOUT_WEIGHTS:
        return WITHOUT_WEIGHTS[family](config, inputs)
    network = build_model(family, **config).eval()
    load_upstream(network, under("weights/", tensors))
    return RUNS[family](network, inputs)


def compare(made, expected):
    assert expected, "the file has no out/ tensor"
    assert not expected.keys() - made.keys(), f"not compared: {sorted(expected.keys() - made.keys())}"
    for name, value in expected.items():
        tolerance = 1e-4 if value.is_floating_point() else 0
        assert made[name].is_floating_point() == value.is_floating_point(), f"{name} is {made[name].dtype}"
        torch.testing.assert_close(
            made[name], value, atol=tolerance, rtol=tolerance, check_dtype=False, msg=f"{name}: {{}}".format
        )


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_matches_upstream(path):
    metadata, tensors = read(path)
    compare(compute(metadata, tensors), under("out/", tensors))


def test_the_folder_holds_vectors():
    assert FILES


def test_a_wrong_or_uncompared_tensor_fails():
    with pytest.raises(AssertionError, match="not compared"):
        compare({"q": torch.ones(2)}, {"q": torch.ones(2), "z": torch.ones(2)})
    with pytest.raises(AssertionError, match="q: "):
        compare({"q": torch.ones(2)}, {"q": torch.ones(2) + 1e-3})
