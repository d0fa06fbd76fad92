import base64
import io
import pickle
import shutil
import zlib

import numpy as np
import pytest
import torch

from policyport import InputError, build_policy, import_policy
from policyport.contract import spaces
from policyport.importers.readers.pickles import read_pickle
from tests.importers.libraries.replay import RECORDED, assert_replays, assert_same_scores, eager_agent, upstream_weights

POLICY = "policies/default_policy"
MODULE = "learner_group/learner/rl_module/default_policy"
VECTOR, BOUNDS = spaces.Box(shape=(5,)), spaces.Box.between([-2, 0], [2, 0.5], (2,))


@pytest.mark.parametrize(
    ("case", "part"),
    [
        *(("2.5-multi-discrete", x) for x in ("algorithm_state.pkl", POLICY, f"{POLICY}/policy_state.pkl")),
        *(("2.61-module-ppo", x) for x in ("learner_group/learner/rl_module", MODULE, f"{MODULE}/module_state.pkl")),
    ],
)
def test_any_part_of_a_checkpoint_leads_to_its_filter(case, part):
    assert_replays(eager_agent(import_policy(RECORDED / f"rllib-{case}" / part)), RECORDED / f"rllib-{case}")


@pytest.mark.parametrize(("case", "part"), [("2.5-multi-discrete", POLICY), ("2.61-module-discrete", MODULE)])
def test_a_part_that_was_copied_away_from_its_filter_is_refused(tmp_path, case, part):
    alone = shutil.copytree(RECORDED / f"rllib-{case}" / part, tmp_path / "alone")
    with pytest.raises(InputError, match="--normalizer none"):
        import_policy(alone)
    assert import_policy(alone, normalizer="none").statistics() == {}


def test_one_of_several_policies_must_be_chosen(copy):
    run = copy("rllib-2.5-dqn")
    shutil.copytree(RECORDED / "rllib-2.5-sac" / POLICY, run.folder / "policies/arm")
    with pytest.raises(InputError, match=r"arm, default_policy\. Choose one with --policy"):
        import_policy(run.folder)
    assert_replays(eager_agent(import_policy(run.folder, options={"policy": "arm"})), RECORDED / "rllib-2.5-sac")


def saved_state(case):
    """The parts of a policy's state that are plain data."""
    state = read_pickle(RECORDED / f"rllib-{case}" / POLICY / "policy_state.pkl")
    config = state["policy_spec"]["config"]
    state["policy_spec"]["config"] = {key: config[key] for key in ("model", "normalize_actions", "observation_filter")}
    return {key: state[key] for key in ("weights", "policy_spec", "connector_configs")}


@pytest.mark.parametrize("by_policy", [False, True])
def test_weights_alone_need_what_the_checkpoint_would_say(tmp_path, by_policy):
    weights = saved_state("2.5-lstm")["weights"]
    (tmp_path / "weights.pkl").write_bytes(pickle.dumps({"default_policy": weights} if by_policy else weights))
    given = {}
    for missing, option in [
        ("--env", {"observation_space": VECTOR, "action_space": BOUNDS}),
        ("--activation", {"activation": "tanh"}),
        ("--normalize-actions", {"options": {"normalize_actions": True}}),
    ]:
        with pytest.raises(InputError, match=missing):
            import_policy(tmp_path / "weights.pkl", **given)
        given |= option
    assert_replays(eager_agent(import_policy(tmp_path / "weights.pkl", **given)), RECORDED / "rllib-2.5-lstm")


@pytest.mark.parametrize("family", ["frame_stack", "frame_stack_full"])
def test_frame_stacking_models_act_as_their_families(tmp_path, family):
    original = build_policy(family, VECTOR, spaces.Discrete(n=3), num_frames=4)
    torch.save(upstream_weights(original), tmp_path / "model.pt")
    assert_same_scores(import_policy(tmp_path, observation_space=VECTOR, action_space=spaces.Discrete(n=3)), original)


def test_a_model_that_only_shares_the_examples_layer_names_gets_no_guessed_activation(tmp_path):
    original = build_policy("frame_stack", VECTOR, spaces.Discrete(n=3), num_frames=1)
    torch.save(upstream_weights(original), tmp_path / "model.pt")
    with pytest.raises(InputError, match="reads one frame"):
        import_policy(tmp_path, observation_space=VECTOR, action_space=spaces.Discrete(n=3))


def encoded(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return base64.b64encode(zlib.compress(buffer.getvalue())).decode()


def statistics(state):
    return state["connector_configs"]["agent"][1][1][1]["running_stats"][0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x["policy_spec"].update(policy_class="PPOTF2Policy"), "PPOTF2Policy, which is not one of the torch"),
        (lambda x: x["policy_spec"]["config"]["model"].update(custom_model="mine"), "custom_model"),
        (lambda x: x["connector_configs"]["agent"][1].append(("Mirror", None)), "the connectors Mirror"),
        (lambda x: x["weights"].update({"gtrxl.weight": np.ones(2)}), "no place for: gtrxl.weight"),
        (lambda x: x.update(weights=print), "damaged or not an RLlib checkpoint"),
        (lambda x: statistics(x).update(mean_array=encoded(np.array([print]))), "Object arrays cannot be loaded"),
        (lambda x: statistics(x).update(mean_array=encoded(np.zeros(5 << 20))), "damaged"),
    ],
)
def test_what_is_not_rllibs_own_is_refused(tmp_path, change, message):
    change(state := saved_state("2.5-ppo"))
    (tmp_path / "policy_state.pkl").write_bytes(pickle.dumps(state))
    with pytest.raises(InputError, match=message):
        import_policy(tmp_path)
