"""The deployed step takes shortcuts and keeps its own memory. It must still act as the training methods do."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.nn.functional import one_hot

from policyport.contract.actions import StepOptions
from policyport.models.blocks.actions import action_encoder
from policyport.models.options.base import ActionSpace
from policyport.models.training.trajectory import Trajectory, merge_views
from tests.models.cases import BUTTONS, CASES, MOTORS, VECTOR, Case, draw_inputs, eager, roll

STEPS = 9


def replayed(case, network, batch):
    """`forward` over one episode's training batch. Each output comes back as [T, ...], with the raw action."""
    obs, kind = batch["obs"], type(network).__module__.rpartition(".")[2]
    if case.family == "actor_critic_recurrent":
        state, steps = network.zero_state(1), []
        for x in obs:
            steps.append(network(x[None], state))
            state = steps[-1]["state"]
        made = {name: torch.cat([step[name] for step in steps]) for name in steps[0]}
    elif kind == "rlpyt_recurrent":
        encoded = action_encoder(ActionSpace.of(case.build().action_space))(batch["prev_actions"])
        made = network(obs[:, None], encoded[:, None], batch["prev_rewards"][:, None])
        made = {name: value[:, 0] for name, value in made.items()}
    elif kind in ("rllib", "sac"):
        made = network(obs[None], None, None, batch["prev_actions"][None], batch["prev_rewards"][None])
        made = {name: value[0] for name, value in made.items()}
    elif kind == "drqn":
        q = network(obs[None])["q"][0]
        made = {"q": q, "action": q.argmax(1)}
    elif kind == "frame_stack":
        made = network(**{name: batch[name] for name in network.views()})
    elif kind == "option_critic":
        return along_options(network, network(obs))
    else:
        made = network([obs] if case.family == "mlp_scorer" else obs)
    if case.family == "actor_critic_mlp":
        made["value"] = made["value"][:, 0]
    return made | ({"action": network.distribution(made).greedy()} if hasattr(network, "distribution") else {})


def along_options(network, made):
    options = [torch.tensor(-1)]
    for t in range(STEPS):
        options.append(network.choose_option({name: x[t] for name, x in made.items()}, options[-1], greedy=True))
    option = torch.stack(options[1:])
    running = network.distribution(made, option)
    return made | {"option": option, "action": running.mu, "mu": running.mu, "log_std": running.log_std}


def rescaled(unit, low, high):
    return low + (unit + 1) * (high - low) / 2


@pytest.mark.parametrize("case", CASES, ids=str)
@torch.no_grad()
def test_acts_as_the_training_methods_do(case):
    policy = case.build()
    network, rng = policy.network, np.random.default_rng(0)
    policy = policy.with_options(StepOptions(outputs=network.extra_outputs()))
    ports = [{name: torch.from_numpy(x) for name, x in draw_inputs(policy, 1, rng).items()} for _ in range(STEPS + 1)]
    seen = [policy.step.encoder(step)["obs"][0] for step in ports]
    state = {port.name: torch.from_numpy(port.zeros(1)) for port in policy.input_ports() if port.name == "state"}
    trajectory, steps = Trajectory(merge_views(network.views()), seen[0]), []
    for t in range(STEPS):
        steps.append(policy(ports[t] | state))
        state = {"state": steps[-1]["next_state"]} if state else {}
        trajectory.add(steps[-1].get("actions", [0])[0], ports[t + 1].get("reward", [0])[0], seen[t + 1])

    expected = replayed(case, network, trajectory.fragment())
    if isinstance(case.actions, spaces.Box):
        low, high = torch.tensor(case.actions.low), torch.tensor(case.actions.high)
        from_tanh = network.action_rule().activation == "tanh"
        expected["action"] = (
            rescaled(expected["action"], low, high) if from_tanh else expected["action"].clamp(low, high)
        )
    elif isinstance(case.actions, spaces.Tuple):
        low, high = (np.concatenate([getattr(box, side) for box in case.actions[1:]]) for side in ("low", "high"))
        expected["action_params"] = rescaled(expected["params"], torch.tensor(low), torch.tensor(high))
    elif isinstance(case.actions, spaces.Discrete):
        expected["action"] = expected["action"] + case.actions.start
    compared = expected.keys() & set(policy.output_names())
    assert compared >= {*network.plain_outputs()} and (case.actions is None or "action" in compared)
    for name in compared:
        found = torch.cat([step[name] for step in steps])
        torch.testing.assert_close(found, expected[name], atol=1e-4, rtol=1e-4, msg=f"{name}: {{}}".format)


@pytest.mark.parametrize("case", [case for case in CASES if case.actions is not None], ids=str)
def test_sampled_actions_belong_to_the_space(case):
    policy = case.build().with_options(StepOptions(sample=True))
    space = case.actions[0] if isinstance(case.actions, spaces.Tuple) else case.actions
    for _, outputs in roll(policy, eager(policy), 4, 8):
        assert all(space.contains(action) for action in outputs["action"])


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_step_changes_nothing_and_takes_any_memory_layout(case):
    policy = case.build()
    weights = {name: value.clone() for name, value in policy.state_dict().items()}
    inputs = {port.name: port.zeros(3) for port in policy.input_ports()} | draw_inputs(
        policy, 3, np.random.default_rng(0)
    )
    transposed = {name: np.asfortranarray(value).copy("K") for name, value in inputs.items()}
    for name, value in eager(policy)(transposed).items():
        np.testing.assert_allclose(value, eager(policy)(inputs)[name], rtol=1e-4, atol=1e-4)
    np.testing.assert_equal(transposed, inputs)
    torch.testing.assert_close(policy.state_dict(), weights, atol=0, rtol=0)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_step_stays_on_its_device_and_never_reads_a_value(case):
    """What capturing a CUDA graph needs. The meta device has no values, and refuses to mix with the CPU."""
    policy = case.build()
    policy = policy.with_options(StepOptions(sample=case.actions is not None, outputs=policy.network.extra_outputs()))
    ports = {port.name: torch.from_numpy(port.zeros(3)).to("meta") for port in policy.input_ports()}
    assert all(value.is_meta for value in policy.to("meta")(ports).values())


def sampled(case, rows, **fixed):
    """One observation many times over, with fresh noise, through the step and through `forward`."""
    policy, rng = case.build(), np.random.default_rng(0)
    policy = policy.with_options(StepOptions(sample=True, outputs=policy.network.extra_outputs()))
    inputs = draw_inputs(policy, rows, rng) | fixed
    inputs["obs"] = inputs["obs"][:1].repeat(rows, 0)
    with torch.no_grad():
        return eager(policy)(inputs), policy.network, policy.network(torch.from_numpy(inputs["obs"]))


@pytest.mark.parametrize("previous", [-1, 0, 2])
@pytest.mark.parametrize("family", ["option_critic", "option_critic_towers"])
def test_options_switch_with_the_stated_probabilities(family, previous):
    torch.manual_seed(0)
    rows, case = 20_000, Case(family, VECTOR, MOTORS, {"hidden_sizes": 8, "use_interest": True})
    outputs, network, made = sampled(case, rows, state=np.full((rows, 1), previous + 1, np.float32))
    fresh = made["pi_omega"][0] / made["pi_omega"][0].sum()
    beta = made["beta"][0, previous] if previous >= 0 else 1.0
    expected = beta * fresh + (1 - beta) * (torch.arange(4) == previous)
    for option in (torch.from_numpy(outputs["option"]), network.choose_option(made, torch.full((rows,), previous))):
        torch.testing.assert_close(one_hot(option, 4).float().mean(0), expected, atol=0.012, rtol=0)
    np.testing.assert_array_equal(outputs["next_state"][:, 0], outputs["option"] + 1)


def test_the_margin_is_the_distance_to_another_option():
    network = Case("option_critic", VECTOR, MOTORS, {"hidden_sizes": [], "option_size": 3}).build().network
    with torch.no_grad():
        for tower, bias in ((network.beta, [-0.25, 2.0, 0.125]), (network.pi_omega, [0.0, 1.0, 1.5])):
            tower.output.weight.zero_()
            tower.output.bias.copy_(torch.tensor(bias))
    made = network.act({"obs": torch.zeros(4, 5), "state_in_0": torch.arange(4.0)[:, None]}, True)
    assert made["option"].tolist() == [2, 0, 2, 2]
    assert made["margin"].tolist() == [0.5, 0.25, 0.5, 0.125]


def test_a_lone_option_is_never_at_a_tie():
    network = Case("option_critic", VECTOR, MOTORS, {"option_size": 1}).build().network
    assert "margin" not in network.act({"obs": torch.zeros(2, 5), "state_in_0": torch.zeros(2, 1)}, True)


def test_a_stack_of_one_frame_has_no_state():
    policy, obs = Case("frame_stack", VECTOR, BUTTONS, {"num_frames": 1}).build(), torch.randn(3, 5)
    assert (policy.spec().input_names, policy.spec().output_names) == (["obs"], ["action"])
    torch.testing.assert_close(policy({"obs": obs})["scores"], policy.network(obs[:, None])["logits"])


def test_a_sampled_q_step_is_epsilon_greedy():
    outputs, _, made = sampled(Case("dueling_dqn", VECTOR, BUTTONS, {"epsilon": 0.4}), 20_000)
    expected = 0.1 + 0.6 * one_hot(made["action"][0], 4).numpy()
    np.testing.assert_allclose(np.bincount(outputs["action"]) / 20_000, expected, atol=0.012)


@pytest.mark.parametrize("case", [case for case in CASES if case.actions == MOTORS], ids=str)
def test_noise_is_scaled_by_the_standard_deviation(case):
    """Greedy outputs skip the standard deviation, and extras compute it another way."""
    policy = case.build()
    lean, full = (policy.with_options(StepOptions(sample=True, outputs=x)) for x in ((), ("mu",)))
    inputs = {port.name: port.zeros(4) for port in lean.input_ports()} | draw_inputs(lean, 4, np.random.default_rng(0))
    ports = {name: torch.from_numpy(value) for name, value in inputs.items()}
    made = full(ports)
    expected = made["mu"] + made["log_std"].exp() * ports["noise"][:, -3:]
    if case.family == "recurrent_sac":
        expected = rescaled(expected.tanh(), torch.tensor(MOTORS.low), torch.tensor(MOTORS.high))
    torch.testing.assert_close(lean(ports)["actions"], expected)
