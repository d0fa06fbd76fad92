import copy

import pytest
import torch
from torch.testing import assert_close

from policyport import InputError, build_policy
from policyport.api.sources import resolve_policy
from policyport.models.build import example_policy
from policyport.models.catalogue import build_model
from policyport.models.weights import load_upstream, load_weights, save_weights, upstream_names
from tests.models.cases import BUTTONS, CASES, MOTORS, VECTOR, Case

SPACES = {"observation_space": VECTOR, "action_space": BUTTONS}


def as_upstream(network):
    return {theirs: network.state_dict()[ours] for ours, theirs in upstream_names(network).items()}


# Upstream's layout changes actor_critic_mlp's first activation, which has its own test.
@pytest.mark.parametrize("case", [case for case in CASES if case.family != "actor_critic_mlp"], ids=str)
def test_every_layout_loads(case):
    source = case.build()
    wrapped = {f"module._orig_mod.{key}": value for key, value in source.network.state_dict().items()}
    for weights in (source.state_dict(), source.network.state_dict(), wrapped, as_upstream(source.network)):
        policy = build_policy(case.family, case.observations, case.actions, **case.options)
        load_weights(policy, weights)
        assert_close(policy.state_dict(), source.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.pop("target_Zhead.model.2.bias"), "Missing: target_Zhead.model.2.bias[.]"),
        (lambda x: x.update({"eval_Zhead.sigma": torch.ones(1)}), "Extra: eval_Zhead.sigma[.]"),
        (lambda x: x.update(supports=torch.ones(3)), r"supports is \[3\], not \[51\]"),
        (lambda x: x.update(supports=[1.0]), "Not tensors: supports"),
        (lambda x: x.update({"module.supports": torch.ones(51)}), "twice"),
    ],
)
def test_a_weight_that_does_not_fit_is_named_and_nothing_is_loaded(change, message):
    policy, weights = example_policy("c51"), as_upstream(example_policy("c51", seed=1).network)
    before = copy.deepcopy(policy.state_dict())
    change(weights)
    with pytest.raises(InputError, match=message):
        load_weights(policy, weights)
    assert_close(policy.state_dict(), before, atol=0, rtol=0)


def test_supports_are_loaded_if_present():
    network, weights = example_policy("c51").network, as_upstream(example_policy("c51", v_max=10).network)
    load_upstream(network, {key: value for key, value in weights.items() if key != "supports"})
    assert network.deltaz() == 4
    load_upstream(network, weights)
    assert network.deltaz() == 0.2


@pytest.mark.parametrize(
    ("family", "key"),
    [
        ("pdqn", "representation.model.0.weight"),
        ("lstm_wrapper", "_value_branch_separate.0._model.0.bias"),
        ("recurrent_sac", "q_net._value_branch_separate.0._model.0.bias"),
    ],
)
def test_weights_that_upstream_never_uses_are_passed_over(family, key):
    source, network = example_policy(family, seed=1).network, example_policy(family).network
    load_upstream(network, as_upstream(source) | {key: torch.ones(1)})
    assert_close(network.state_dict(), source.state_dict())


@pytest.mark.parametrize("family", ["reinforce_mlp", "actor_critic_mlp"])
@pytest.mark.parametrize("trained_with", [False, None])
def test_the_weights_decide_whether_the_first_layer_has_a_relu(family, trained_with):
    source, obs = Case(family, VECTOR, MOTORS, {"first_activation": trained_with}).build().network, torch.randn(3, 5)
    policy = build_policy(family, VECTOR, MOTORS)
    load_weights(policy, source.state_dict() if trained_with is None else as_upstream(source))
    rebuilt = build_model(family, **policy.network.recipe[1])
    rebuilt.load_state_dict(policy.network.state_dict())
    assert_close((policy.network(obs), rebuilt(obs)), (source(obs), source(obs)))
    setting = next(x for x in policy.source.settings if x.name == "first_activation")
    assert setting.origin == ("default" if trained_with is None else "the weights")


def test_a_refused_load_keeps_the_first_relu():
    policy = example_policy("reinforce_mlp")
    before = repr(policy), policy.network.recipe
    with pytest.raises(InputError, match="Missing"):
        load_weights(policy, {"model.1.weight": torch.ones(1)})
    assert (repr(policy), policy.network.recipe) == before


def test_saved_weights_bring_their_options(tmp_path):
    source = Case("c51", VECTOR, BUTTONS, {"activation": "elu", "representation": {"hidden_sizes": [4, 4]}}).build()
    save_weights(source, path := tmp_path / "c51.safetensors")
    policy = resolve_policy("c51", weights=path, **SPACES)
    assert policy.network.recipe == source.network.recipe
    assert_close(policy.state_dict(), source.state_dict())
    assert resolve_policy("c51", weights=path, epsilon=0.5, **SPACES).network.action_rule().epsilon == 0.5
    with pytest.raises(InputError, match="weights of c51, not qr_dqn"):
        resolve_policy("qr_dqn", weights=path, **SPACES)


def test_saved_weights_refuse_other_action_bounds(tmp_path):
    save_weights(build_policy("ddpg", VECTOR, MOTORS), path := tmp_path / "ddpg.safetensors")
    with pytest.raises(InputError, match=r"action_space.(low|high)"):
        resolve_policy("ddpg", weights=path, observation_space=VECTOR, action_space=type(MOTORS)(-1, 1, (3,)))
