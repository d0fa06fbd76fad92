import numpy as np
import pytest
import torch

from policyport import InputError, build_policy, import_policy
from policyport.contract import spaces
from tests.importers.libraries.replay import RECORDED, assert_replays, assert_same_scores, eager_agent, upstream_weights


@pytest.mark.parametrize(
    ("case", "missing", "options"),
    [
        ("dqn", "--obsnorm-range", {"obsnorm_range": 3}),
        ("td3", "--activation-action", {"activation_action": "tanh"}),
        ("qr", "fit qr_dqn or c51", {"quantile_num": 4}),
    ],
)
def test_without_a_config_each_setting_is_asked_for(copy, case, missing, options):
    run = copy(f"xuance-1.4-{case}")
    activation = "leaky_relu" if "leaky_relu" in run.config.read_text() else "relu"
    run.config.unlink()
    with pytest.raises(InputError, match="--activation elu"):
        import_policy(run.checkpoint)
    with pytest.raises(InputError, match=missing):
        import_policy(run.checkpoint, activation=activation)
    assert_replays(eager_agent(import_policy(run.checkpoint, activation=activation, options=options)), run.folder)


def test_actions_are_clipped_to_the_bounds_and_not_rescaled():
    policy = import_policy(RECORDED / "xuance-1.4-td3", action_space=spaces.Box.between(-2, 2, (2,)))
    assert_replays(eager_agent(policy), RECORDED / "xuance-1.4-td3")


def test_weights_that_fit_two_families_need_a_name(copy):
    with pytest.raises(InputError, match="fit pdqn or mpdqn"):
        import_policy(copy("xuance-1.4-mpdqn").set("policy", None).checkpoint)


@pytest.mark.parametrize("norm", [None, "GroupNorm", "BatchNorm", "LayerNorm"])
def test_an_image_policy_saved_as_a_bare_state_dict(tmp_path, norm):
    images = spaces.Box(shape=(12, 12, 2), dtype="uint8", low=0, high=255)
    cnn = {"type": "cnn", "kernels": [4, 3], "strides": [2, 1], "filters": [4, 6], "normalize": norm}
    original = build_policy("dqn", images, spaces.Discrete(n=3), hidden_size=[5], representation=cnn)
    torch.save(upstream_weights(original), tmp_path / "model.pth")
    with pytest.raises(InputError, match="reads images"):
        import_policy(tmp_path, activation="relu")
    policy = import_policy(tmp_path, activation="relu", observation_space=images, options={"strides": [2, 1]})
    assert_same_scores(policy, original)


@pytest.mark.parametrize(
    ("case", "key"), [("dqn", "representation_hidden_size"), ("dqn", "q_hidden_size"), ("td3", "actor_hidden_size")]
)
def test_the_config_of_another_run_is_refused(copy, case, key):
    run = copy(f"xuance-1.4-{case}")
    assert_replays(eager_agent(import_policy(run.set(key, [6, 4]).checkpoint)), run.folder)
    with pytest.raises(InputError, match=f"sets {key} to"):
        import_policy(run.set(key, [6, 5]).checkpoint)


def test_stray_statistics_are_neither_used_nor_ignored(copy):
    with pytest.raises(InputError, match="training did not normalise"):
        import_policy(copy("xuance-1.4-dqn").set("use_obsnorm", False).checkpoint)


def test_statistics_that_are_lost_or_are_something_else_are_refused(copy):
    run = copy("xuance-1.4-dqn")
    file = run.folder / "obs_rms.npy"
    for saved in ({"mean": print, "var": print}, np.ones(5), {"mean": np.zeros(5), "var": -np.ones(5)}):
        np.save(file, saved)
        with pytest.raises(InputError, match="damaged or not"):
            import_policy(run.checkpoint)
    np.save(file, {"mean": np.zeros(4), "var": np.ones(4)})
    with pytest.raises(InputError, match=r"observations of shape \[4\]"):
        import_policy(run.checkpoint)
    file.unlink()
    with pytest.raises(InputError, match="says that observations were normalised"):
        import_policy(run.checkpoint)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda saved: saved["policy"].update({"representation.gate": torch.ones(1)}), "Extra: representation.gate"),
        (lambda saved: saved.update(policy={"actor.mu.0.weight": torch.ones(1, 1)}), "none of its DQN"),
    ],
)
def test_other_networks_are_refused(copy, change, message):
    with pytest.raises(InputError, match=message):
        import_policy(copy("xuance-1.4-noisy").change_weights(change).checkpoint)
