"""Each family starts from upstream's initialisation. Layers are named by their upstream keys."""

import math

import pytest
import torch
from torch.testing import assert_close

from policyport.models.build import example_policy
from policyport.models.weights import upstream_names

ROOT_TWO = math.sqrt(2)


def orthogonal(gain):
    def check(weight):
        assert_close(torch.linalg.svdvals(weight.flatten(1)), torch.full([min(weight.flatten(1).shape)], gain))

    return check


def normal(variance):
    def check(weight):
        std = math.sqrt(variance(weight[0].numel(), len(weight)))
        assert weight.std() == pytest.approx(std, rel=0.1)
        assert weight.abs().max() > 2.5 * std  # A uniform one ends at 1.73.

    return check


def uniform(bound):
    def check(weight):
        assert 0.9 < weight.abs().max() / bound(weight[0].numel(), len(weight)) <= 1

    return check


def normc(weight):
    assert_close(weight.norm(dim=1), torch.ones(len(weight)))


kaiming, xavier_normal = normal(lambda inputs, _: 2 / inputs), normal(lambda inputs, outputs: 2 / (inputs + outputs))
xavier = uniform(lambda inputs, outputs: math.sqrt(6 / (inputs + outputs)))
torch_default = uniform(lambda inputs, _: inputs**-0.5)
hidden, quiet, unit = orthogonal(ROOT_TWO), orthogonal(0.01), orthogonal(1.0)
INTEREST = {"use_interest": True}

EXPECTED = [
    ("actor_critic_shared", {}, {"backbone.model.2": hidden, "action_head.head.linear_layer": quiet}),
    ("actor_critic_separate", {}, {"value_backbone.model.0": hidden, "value_head.linear_layer": unit}),
    ("gaussian_mlp", {}, {"mu.0.model.2": torch_default}),
    ("gaussian_mlp", {"baselines_init": True}, {"mu.0.model.2": hidden, "mu.0.model.4": quiet, "v.model.4": unit}),
    ("categorical_conv", {"hidden_sizes": 64}, {"conv.conv.2": kaiming, "pi_v_mlp.model.0": kaiming}),
    ("categorical_conv", {"hidden_sizes": 64, "kiaming_init": False}, {"conv.conv.2": torch_default}),
    ("option_critic", INTEREST, {"mu.0.model.0": hidden, "mu.1.pi_mu.0": quiet, "q.model.4": unit}),
    ("option_critic", INTEREST, dict.fromkeys(["beta.0.model.4", "pi_omega.0.model.4", "pi_omega_I.0.model.4"], unit)),
    ("option_critic", {"baselines_init": False, "mu_nonlinearity": None}, {"mu.1.pi_mu.0": torch_default}),
    ("option_critic_towers", INTEREST, {"model.pi_omega.1": quiet, "model.beta.1": hidden, "model.interest.1": hidden}),
    ("option_critic_towers", {"use_diversity": True}, {"model.q.1": unit, "model.q_ent.1": hidden}),
    ("rnd_bonus", {}, {"target_model.extractor.model.4": hidden, "distill_model.extractor.model.0": hidden}),
    ("mlp_scorer", {}, {"mlp.net.0": xavier, "mlp.net.4": xavier}),
    ("dqn", {}, {"representation.model.0": unit, "eval_Qhead.model.2": unit}),
    ("dqn", {"initialize": None}, {"eval_Qhead.model.0": torch_default}),
    ("c51", {}, {"eval_Zhead.model.2": unit}),
    ("dueling_dqn", {}, {"eval_Qhead.v_model.0": unit, "eval_Qhead.a_model.2": torch_default}),
    ("qr_dqn", {}, {"eval_Zhead.model.0": unit, "eval_Zhead.model.2": torch_default}),
    ("drqn", {}, {"representation.model.0": unit, "eval_Qhead.model.0": torch_default}),
    ("td3", {}, {"actor.model.2": unit, "critic_B.model.0": unit}),
    ("spdqn", {}, {"conactor.model.2": unit, "qnetwork.1.model.0": unit}),
    ("lstm_wrapper", {}, {"_hidden_layers.1._model.0": normc, "_value_branch._model.0": xavier}),
    ("fc_lstm", {}, {"fc1": torch_default, "action_branch": torch_default}),
    ("frame_stack_full", {}, {"layer2._model.0": xavier, "out._model.0": xavier}),
    ("recurrent_sac", {}, {"q_net._hidden_layers.0._model.0": normc, "action_model._logits_branch._model.0": xavier}),
]


def weights_of(family, **options):
    network = example_policy(family, **options).network
    return {theirs: network.state_dict()[ours] for ours, theirs in upstream_names(network).items()}


@pytest.mark.parametrize(("family", "options", "checks"), EXPECTED, ids=[row[0] for row in EXPECTED])
def test_layers_start_as_upstream(family, options, checks):
    weights = weights_of(family, **options)
    for layer, check in checks.items():
        check(weights[f"{layer}.weight"])
        assert bool(weights[f"{layer}.bias"].any()) == (check is torch_default), layer


def test_recurrent_weights_start_as_upstream():
    xavier_normal(weights_of("actor_critic_recurrent")["backbone.rnn_cell.weight_hh"])
    unit(weights_of("drqn")["eval_Qhead.rnn_layer.weight_hh_l0"])
    torch_default(weights_of("fc_lstm")["lstm.weight_hh_l0"])


def test_the_least_std_is_part_of_the_initial_one():
    network = example_policy("gaussian_selective", init_log_std=-1.0, min_std=0.2).network
    assert_close(network(torch.zeros(17))["log_std"], torch.full([6], -1.0))


@pytest.mark.parametrize(("options", "entropy"), [({}, -6.0), ({"target_entropy": -2}, -2.0)])
def test_sac_starts_with_its_temperature_and_target(options, entropy):
    weights = weights_of("recurrent_sac", initial_alpha=0.5, **options)
    assert_close(torch.cat([weights["log_alpha"], weights["target_entropy"]]), torch.tensor([math.log(0.5), entropy]))


def test_reset_weights_starts_again():
    network = example_policy("actor_critic_shared", **{"backbone.normalization": "layer"}).network
    for weight in network.parameters():
        weight.data.fill_(3.0)
    network.reset_weights()
    quiet(network.action_head.weight)
    assert not network.log_std().any()
