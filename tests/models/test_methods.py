"""What the families do besides acting, where upstream's recorded runs do not reach or upstream is wrong."""

import copy
import math

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from policyport import InputError
from tests.models.cases import BUTTONS, CASES, HWC, MOTORS, SKILLS, SMALL_CNN, SMALL_CONV, SMALL_LSTM, VECTOR, Case


def network_of(family, actions=BUTTONS, observations=VECTOR, **options):
    torch.manual_seed(0)
    return Case(family, observations, actions, options).build().network


@pytest.mark.parametrize(
    ("family", "actions", "options", "shape"),
    [
        ("gaussian_mlp", MOTORS, {}, (5,)),
        ("gaussian_lstm", MOTORS, {"hidden_sizes": 8, "lstm_size": 4}, (5,)),
        ("constrained_gaussian", MOTORS, {"hidden_sizes": 8, "lstm_size": 8}, (5,)),
        ("option_critic_towers", MOTORS, {}, (5,)),
        ("categorical_conv", BUTTONS, SMALL_CONV, (3, 20, 24)),
    ],
)
def test_outputs_lead_as_the_input_did(family, actions, options, shape):
    network = network_of(family, actions, VECTOR if len(shape) == 1 else HWC, **options)
    inputs = torch.randn(1, 4, *shape), torch.randn(1, 4, 3), torch.randn(1, 4)
    timed, batched, alone = (network(*(x[index] for x in inputs)) for index in ((), (0,), (0, 2)))
    for name, value in timed.items():
        # A lone axis is the batch, and the state keeps its three axes.
        assert_close((batched[name], alone[name]), (value, value[:, 2:3]) if name in "hc" else (value[0], value[0, 2]))


def test_evaluate_replays_the_steps_that_were_taken():
    network = network_of("actor_critic_recurrent", MOTORS, **{"backbone.hidden_size": 6})
    obs, dones = torch.randn(7, 3, 5), torch.rand(7, 3) < 0.3
    first = state = torch.randn(3, network.state_dim)
    steps = []
    for t in range(7):
        steps.append(network.step(obs[t], state))
        state = steps[-1]["state"] * ~dones[t, :, None]
    taken = {name: torch.stack([step[name] for step in steps]) for name in steps[0]}
    expected = {"logprob": taken["logprob"], "value": taken["value"], "entropy": network.entropy(taken["params"])}
    assert_close(network.evaluate(obs, taken["action"], first, dones), expected)


def test_evaluate_takes_a_rollout_of_images():
    network, obs = network_of("actor_critic_separate", observations=HWC), torch.rand(2, 3, 20, 24, 3)
    taken = network.step(obs[1])
    assert_close(network.evaluate(obs, taken["action"].expand(2, 3))["logprob"][1], taken["logprob"])
    assert_close(network.policy(obs[1]), taken["params"])


@pytest.mark.parametrize(("family", "divides_floats"), [("actor_critic_shared", False), ("dqn", True)])
def test_which_images_are_divided_by_255(family, divides_floats):
    network, images = network_of(family, observations=HWC), torch.randint(256, (2, 20, 24, 3), dtype=torch.uint8)
    assert_close(network(images / (1.0 if divides_floats else 255.0)), network(images))


@pytest.mark.parametrize("norm", ["GroupNorm", "LayerNorm"])
def test_cnn_norms_follow_the_activation(norm):
    spec = SMALL_CNN | {"kernels": 4, "strides": 2, "filters": 6, "normalize": norm}
    representation = network_of("dqn", observations=HWC, representation=spec).representation
    images, (conv, _, layer) = torch.randint(256, (2, 20, 24, 3), dtype=torch.uint8), representation.model
    x = functional.conv2d(images.permute(0, 3, 1, 2) / 255, conv.weight, conv.bias, stride=2, padding=1).relu()
    groups = x.reshape(2, 3 if norm == "GroupNorm" else 1, -1)
    x = ((groups - groups.mean(2, True)) / (groups.var(2, correction=0, keepdim=True) + 1e-5).sqrt()).reshape(x.shape)
    gain, shift = (w[:, None, None] if norm == "GroupNorm" else w for w in (layer.weight, layer.bias))
    assert_close(representation(images), (x * gain + shift).amax((2, 3)))


@pytest.mark.parametrize(("family", "actions"), [("dqn", BUTTONS), ("td3", MOTORS), ("spdqn", SKILLS)])
def test_targets_follow_their_networks(family, actions):
    network = network_of(family, actions, normalize="BatchNorm")
    before = copy.deepcopy(network.state_dict())
    pairs = {key: key.removeprefix("target_") for key in before if key.startswith("target_")}
    network.soft_update(0.25)
    for target, source in pairs.items():
        is_statistic = "running" in target or "num_batches" in target
        expected = before[source] if is_statistic else 0.75 * before[target] + 0.25 * before[source]
        assert_close(network.state_dict()[target], expected)
    network.copy_target()
    assert_close([network.state_dict()[target] for target in pairs], [before[source] for source in pairs.values()])


def test_weight_noise_is_fresh_shared_by_the_batch_and_never_stored():
    network, obs = network_of("noisy_dqn", normalize="LayerNorm"), torch.randn(1, 5).expand(2, 5)
    before, calm = copy.deepcopy(network.state_dict()), network(obs)["q"]
    network.copy_target()
    network.update_noise(0.1)
    first, second, target = network(obs)["q"], network(obs)["q"], network.target(obs)["q"]
    assert_close(first[0], first[1])
    assert len({tuple(q[0].tolist()) for q in (calm, first, second, target)}) == 4
    assert_close(network.act({"obs": obs}, False)["scores"], calm)
    assert_close(network.head.state_dict(), {key[5:]: x for key, x in before.items() if key.startswith("head.")})


def test_weight_noise_has_the_stated_scale():
    network = network_of("noisy_dqn", representation="identical", hidden_size=[], noise_scale=0.5)
    q = torch.cat([network(torch.ones(1, 5))["q"] for _ in range(500)])
    assert q.std(0).mean().item() == pytest.approx(0.5 * math.sqrt(5 + 1), rel=0.05)


def test_atoms_are_evenly_spaced():
    assert network_of("c51", atom_num=5, v_min=-1, v_max=1).deltaz() == 0.5


@pytest.mark.parametrize("rnn", ["LSTM", "GRU"])
def test_one_row_of_a_recurrent_state_is_reset(rnn):
    network = network_of("drqn", rnn=rnn, recurrent_layer_N=2, recurrent_hidden_size=4)
    made = network(torch.randn(3, 6, 5), **network.init_hidden(3))
    state = network.init_hidden_item(made, 1)
    assert list(state) == ["h", "c"][: 1 + (rnn == "LSTM")]
    for name, part in state.items():
        assert_close(part, made[name] * torch.tensor([1, 0, 1])[:, None])


def test_exploration_stays_in_the_range_that_is_deployed():
    obs = torch.randn(500, 5)
    unit, plain = (network_of("ddpg", MOTORS, rescale_actions=x).explore(obs, 10.0) for x in (True, False))
    assert_close(unit.aminmax(dim=0)[:], (-torch.ones(3), torch.ones(3)))
    assert_close(plain.aminmax(dim=0)[:], (torch.tensor(MOTORS.low), torch.tensor(MOTORS.high)))


def test_td3_draws_its_own_target_noise():
    network, obs = network_of("td3", MOTORS), torch.randn(4, 5)
    torch.manual_seed(3)
    drawn = network.q_target(obs)
    torch.manual_seed(3)
    assert_close(drawn, network.q_target(obs, torch.randn(4, 3)))


@pytest.mark.parametrize("training", [False, True])
def test_the_batched_pass_equals_separate_passes(training):
    network = network_of("mpdqn", SKILLS, normalize="BatchNorm").train(training)
    obs, params, passes = torch.randn(6, 5), torch.randn(6, 6), []
    for choice, (start, stop) in enumerate([(0, 2), (2, 3), (3, 6)]):
        alone = functional.pad(params[:, start:stop], (start, 6 - stop))
        passes.append(network.qnetwork.model(torch.cat([obs, alone], 1))[:, choice])
    assert_close(network.q_eval(obs, params), torch.stack(passes, 1))


def test_option_values_use_normalised_probabilities():
    network = network_of("option_critic", MOTORS, use_interest=True)
    made = network(torch.randn(2, 5))
    value = (made["q"] * functional.normalize(made["pi_omega"], p=1, dim=1)).sum(1)
    beta, q = made["beta"][0, 3], made["q"][0, 3]
    expected = torch.stack([(1 - beta) * q + beta * value[0], value[1]])
    assert_close((made["value"], network.arrival_value(made, torch.tensor([3, -1]))), (value, expected))


def test_rnd_changes_moments_only_when_told_to():
    network, obs = network_of("rnd_bonus", None).train(), torch.randn(3, 4, 5)
    assert network(obs)["bonus"].shape == (3, 4) and network.obs_rms.count == 0
    network.compute_bonus(obs)
    assert network.obs_rms.count == 12


@pytest.mark.parametrize("family", ["rnd_bonus", "mlp_scorer"])
def test_a_network_on_vectors_trains_on_what_the_encoder_makes_of_an_image(family):
    policy, ports = Case(family, HWC, None, {}).build(), {"obs": torch.randint(256, (3, *HWC.shape), dtype=torch.uint8)}
    obs, (name,) = policy.step.encoder(ports)["obs"], policy.output_names()
    assert_close(policy.network([obs] if family == "mlp_scorer" else obs)[name], policy(ports)[name])


def test_rnd_scales_constant_rewards_finitely_and_keeps_its_batch():
    network = network_of("rnd_bonus", None)
    assert not network.normalize_int_rew(torch.zeros(4, 2)).any()
    with pytest.raises(InputError, match="same B"):
        network.normalize_int_rew(torch.zeros(4, 3))


def test_a_sac_critic_reads_each_new_action():
    network = network_of("recurrent_sac", MOTORS, policy_model_config=SMALL_LSTM, q_model_config=SMALL_LSTM)
    obs, first, second = torch.randn(2, 3, 5), torch.randn(2, 3, 3), torch.randn(2, 3, 3)
    values = [network.q_net(obs, action=action)["q"] for action in (first, second, first)]
    assert torch.equal(values[0], values[2]) and not torch.allclose(values[0], values[1])


def test_sac_bounds_its_standard_deviation():
    network = network_of("recurrent_sac", MOTORS, policy_model_config=SMALL_LSTM, q_model_config=SMALL_LSTM)
    network.head.linear.bias.data[3:5] = torch.tensor([-50.0, 50.0])
    assert network(torch.randn(1, 1, 5))["log_std"][0, 0, :2].tolist() == [-5.0, 2.0]


def test_the_value_can_come_from_the_first_layer():
    network = network_of("frame_stack_full", value_from="first")
    network(torch.randn(2, 3, 5), torch.zeros(2, 3), torch.zeros(2, 3))["value"].sum().backward()
    assert network.first[0].weight.grad.any() and network.second[0].weight.grad is None


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("case", [x for x in CASES if x.family in ("drqn", "fc_lstm", "c51", "mpdqn")], ids=str)
def test_the_training_forward_scripts_too(case):
    network = case.build().network
    obs = torch.randn((2, 3, 5) if network.views() else (2, 5))
    assert_close(torch.jit.script(network)(obs), network(obs))
