"""The families are ordinary trainable modules: each loss reaches the weights that it should, and no others."""

import socket

import pytest
import torch
from torch import distributed, multiprocessing
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from policyport import build_policy
from tests.models.cases import BUTTONS, HWC, MOTORS, SKILLS, SMALL_CONV, SMALL_LSTM, VECTOR, Case

OBS, SEQUENCES, ACTIONS = torch.linspace(-2, 2, 20).reshape(4, 5), torch.ones(2, 3, 5), torch.ones(4, 3)
IMAGES = torch.ones(2, 3, 20, 24)
SAC = {"policy_model_config": SMALL_LSTM, "q_model_config": SMALL_LSTM, "twin_q": True}


def logprob(network, *inputs):
    distribution = network.distribution(network(*inputs))
    return distribution.logprob(distribution.sample().detach())


# A family, its action space and options, a loss, and the submodules that the loss must train.
LOSSES = [
    ("actor_critic_shared", MOTORS, {}, lambda n: logprob(n, OBS), "backbone action_head log_std"),
    ("actor_critic_separate", BUTTONS, {}, lambda n: n.value(OBS), "value_backbone value_head"),
    (
        "actor_critic_recurrent",
        BUTTONS,
        {},
        lambda n: n.evaluate(SEQUENCES, torch.ones(2, 3))["value"],
        "cell value_head",
    ),
    ("gaussian_mlp", MOTORS, {"normalize_observation": True}, lambda n: logprob(n, OBS), "mu log_std"),
    ("gaussian_selective", MOTORS, {"min_std": 0.1}, lambda n: logprob(n, OBS), "mu log_std"),
    (
        "gaussian_lstm",
        MOTORS,
        {},
        lambda n: logprob(n, SEQUENCES, SEQUENCES[..., :3], SEQUENCES[..., 0]),
        "mlp lstm head",
    ),
    ("constrained_gaussian", MOTORS, {}, lambda n: n(OBS)["c_value"], "body constraint"),
    ("categorical_conv", BUTTONS, SMALL_CONV, lambda n: logprob(n, IMAGES), "conv trunk head"),
    ("categorical_conv", BUTTONS, SMALL_CONV | {"stop_conv_grad": True}, lambda n: logprob(n, IMAGES), "trunk head"),
    ("option_critic", MOTORS, {"use_interest": True}, lambda n: n(OBS)["value"], "q pi_omega interest"),
    ("option_critic_towers", MOTORS, {"use_diversity": True}, lambda n: n(OBS)["q_ent"], "q.hidden q_ent"),
    ("rnd_bonus", None, {}, lambda n: n(OBS)["loss"], "distill_model"),
    ("reinforce_mlp", MOTORS, {}, lambda n: logprob(n, OBS), "policy_model"),
    ("actor_critic_mlp", BUTTONS, {}, lambda n: n(OBS)["value"], "value_model"),
    ("mlp_scorer", None, {}, lambda n: n([OBS[:, :2], OBS[:, 2:]])["score"], "mlp"),
    *(
        (family, BUTTONS, options, lambda n: n(OBS)["q"] - n.target(OBS)["q"], "representation head")
        for family, options in {"dqn": {}, "dueling_dqn": {}, "noisy_dqn": {"noise_scale": 0.1}, "c51": {}}.items()
    ),
    ("qr_dqn", BUTTONS, {}, lambda n: n(OBS)["z"] - n.target(OBS)["z"], "representation head"),
    ("drqn", BUTTONS, {}, lambda n: n(SEQUENCES)["q"] - n.target(SEQUENCES)["q"], "representation head"),
    ("ddpg", MOTORS, {"representation": "mlp"}, lambda n: n.q_action(OBS, ACTIONS) - n.q_target(OBS), "critics"),
    ("td3", MOTORS, {}, lambda n: n.q_policy(OBS), "actor critics"),
    ("pdqn", SKILLS, {}, lambda n: n.q_eval(OBS, n.target_action(OBS)), "qnetwork"),
    ("mpdqn", SKILLS, {}, lambda n: n.q_policy(OBS), "conactor qnetwork"),
    ("spdqn", SKILLS, {}, lambda n: n.q_eval(OBS, torch.ones(4, 6))[:, 1], "qnetwork.models.1"),
    ("lstm_wrapper", MOTORS, SMALL_LSTM, lambda n: logprob(n, SEQUENCES), "body head"),
    ("frame_stack", BUTTONS, {}, lambda n: n(SEQUENCES)["value"], "first value"),
    ("recurrent_sac", MOTORS, SAC, lambda n: n.distribution(n(SEQUENCES)).sample_with_logprob()[1], "body head"),
    ("recurrent_sac", BUTTONS, SAC, lambda n: n.twin_q_net(SEQUENCES)["q"], "twin_q_net"),
]


def trained_by(network, loss):
    torch.manual_seed(0)
    loss(network.train()).square().sum().backward()
    return {name for name, weight in network.named_parameters() if weight.grad is not None and weight.grad.any()}


@pytest.mark.parametrize(("family", "actions", "options", "loss", "parts"), LOSSES, ids=[row[0] for row in LOSSES])
def test_gradients_reach_the_right_weights(family, actions, options, loss, parts):
    network = Case(family, HWC if family == "categorical_conv" else VECTOR, actions, options).build().network
    prefixes = tuple(f"{part}." for part in parts.split())
    assert trained_by(network, loss) == {name for name, _ in network.named_parameters() if name.startswith(prefixes)}


@pytest.mark.parametrize(
    ("family", "options", "group", "loss"),
    [
        ("actor_critic_separate", {}, "policy_parameters", lambda n: n.policy(OBS)),
        ("td3", {"representation": "mlp"}, "actor_parameters", lambda n: n(OBS)["action"]),
        ("td3", {"representation": "mlp"}, "critic_parameters", lambda n: sum(n.q_action(OBS, ACTIONS))),
        ("recurrent_sac", SAC, "policy_parameters", lambda n: n(SEQUENCES)["logits"]),
    ],
)
def test_parameter_groups_hold_what_their_loss_trains(family, options, group, loss):
    network = Case(family, VECTOR, MOTORS, options).build().network
    members = set(getattr(network, group)())
    assert trained_by(network, loss) == {name for name, weight in network.named_parameters() if weight in members}


def q_loss(model, network, obs, actions, rewards):
    target = rewards + 0.9 * network.target(obs.roll(1, 1))["q"].amax(1)
    return mse_loss(model(obs)["q"].gather(1, actions[:, None])[:, 0], target)


def actor_critic_loss(model, network, obs, actions, rewards):
    made = model(obs)
    return mse_loss(made["value"], rewards) - (network.distribution(made).logprob(actions) * rewards).mean()


def train(rows, wrap):
    """Both families' weights, and their first and last losses, after some steps on these rows of one batch."""
    generator, results = torch.Generator().manual_seed(0), {}
    obs = torch.randn(16, 5, generator=generator)
    batch = obs, torch.randint(4, (16,), generator=generator), obs[:, 0].abs()
    for family, loss_of in {"dueling_dqn": q_loss, "actor_critic_shared": actor_critic_loss}.items():
        network = build_policy(family, VECTOR, BUTTONS, seed=0).network
        model, optimizer, losses = wrap(network), torch.optim.SGD(network.parameters(), 0.02), []
        for _ in range(10):
            optimizer.zero_grad()
            losses.append(loss_of(model, network, *(column[rows] for column in batch)))
            losses[-1].backward()
            optimizer.step()
        assert losses[-1] < losses[0]
        results[family] = network.state_dict()
    return results


def train_half(rank, folder):
    distributed.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=2)
    torch.save(train(slice(rank, None, 2), DistributedDataParallel), folder / f"{rank}.pt")
    distributed.destroy_process_group()


def test_two_processes_learn_what_one_does(tmp_path, monkeypatch, pytestconfig):
    monkeypatch.syspath_prepend(pytestconfig.rootpath)  # The new processes import this file.
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", next(name for _, name in socket.if_nameindex() if name.startswith("lo")))
    multiprocessing.spawn(train_half, (tmp_path,), nprocs=2)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert_close(first, second, atol=0, rtol=0)
    assert_close(first, train(slice(None), lambda network: network))
