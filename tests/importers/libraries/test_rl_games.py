import numpy as np
import pytest
import torch
import yaml

from policyport import InputError, import_policy
from policyport.contract import spaces
from tests.importers.libraries.replay import RECORDED, assert_replays, eager_agent, replay

MLP = "rl_games-1.6.5-mlp"
BOUNDS = spaces.Box.between(-2, 2, (2,))


@pytest.mark.parametrize("case", ["6.5-lstm-joined", "6.5-gru-first", "6.5-d2rl", "6.1-lstm-first", "6.1-discrete-gru"])
def test_the_layer_sizes_show_the_arrangement_without_a_config(copy, case):
    run = copy(f"rl_games-1.{case}")
    run.config.unlink()
    with pytest.raises(InputError, match="--activation"):
        import_policy(run.checkpoint)
    policy = import_policy(run.checkpoint, activation="elu", action_space=None if "discrete" in case else BOUNDS)
    assert_replays(eager_agent(policy), run.folder)


def test_sizes_that_fit_two_arrangements_are_the_users_to_settle(tmp_path):
    layers = {"actor_mlp.0": torch.nn.Linear(4, 4), "rnn.rnn": torch.nn.GRU(4, 4), "logits": torch.nn.Linear(4, 2)}
    model = {f"a2c_network.{name}.{key}": x for name in layers for key, x in layers[name].state_dict().items()}
    torch.save({"model": model}, tmp_path / "run.pth")
    with pytest.raises(InputError, match="--before-mlp"):
        import_policy(tmp_path / "run.pth", activation="elu")
    assert import_policy(tmp_path / "run.pth", activation="elu", options={"before_mlp": True}).spec().state


def as_version_1_1_saved_it(saved):
    """The statistics lie beside the model, and the recurrent layer has no wrapper."""
    model = {key.replace("rnn.rnn.", "rnn."): value for key, value in saved["model"].items()}
    names = ("running_mean", "running_var", "count")
    return {"running_mean_std": {name: model.pop(f"running_mean_std.{name}") for name in names}, "model": model}


@pytest.mark.parametrize(
    "change",
    [
        as_version_1_1_saved_it,
        lambda saved: {0: saved},
        lambda saved: {"model": {f"_orig_mod.{key}": value for key, value in saved["model"].items()}},
    ],
)
def test_other_ways_to_save_the_same_weights(copy, change):
    run = copy("rl_games-1.6.1-lstm-first").change_weights(change)
    assert_replays(eager_agent(import_policy(run.checkpoint)), run.folder)


def test_an_isaac_gym_run_clips_its_observations_and_acts_within_one(copy):
    run = copy(MLP)
    params = yaml.safe_load(run.config.read_text())["params"]
    del params["env"]
    run.config.unlink()
    config = {"task": {"env": {"clipObservations": 2.5, "clipActions": 1.0}}, "train": {"params": params}}
    (run.folder / "config.yaml").write_text(yaml.safe_dump(config))
    clipped = np.load(run.folder / "expected.npz")["obs"].clip(-2.5, 2.5)
    expected = replay(eager_agent(import_policy(RECORDED / MLP)), run.folder, clipped)[0] / 2
    np.testing.assert_allclose(replay(eager_agent(import_policy(run.checkpoint)), run.folder)[0], expected, atol=1e-6)


def test_the_bounds_come_from_a_gymnasium_environment_or_are_left_to_the_caller(copy):
    run = copy(MLP).set("params.env", None).set("params.config.env_name", "os:Pendulum-v1")
    policy = import_policy(run.checkpoint)
    assert policy.action_space.high == 1 and "rescaling" in policy.source.left_to_caller[0]
    run.change_weights(
        lambda saved: saved["model"].update({k: v[:1] for k, v in saved["model"].items() if ".mu" in k or "sigma" in k})
    )
    made, expected = replay(
        eager_agent(import_policy(run.set("params.config.env_name", "Pendulum-v1").checkpoint)), run.folder
    )
    np.testing.assert_allclose(made, expected[..., :1], atol=2e-5)


def test_a_player_that_does_not_clip_does_not_rescale(copy):
    run = copy(MLP).set("params.config.clip_actions", False)
    made, rescaled = replay(eager_agent(import_policy(run.checkpoint)), run.folder)
    np.testing.assert_allclose(2 * made.clip(-1, 1), rescaled, atol=2e-5)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("params.network.name", "ase", "--network"),
        ("params.model.name", "my_model", "--algorithm"),
        ("params.network.mlp.units", [6, 4], "layers are"),
        ("params.env.clip_actions", "${task.clip}", "sets params.env.clip_actions to"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(copy, key, value, message):
    with pytest.raises(InputError, match=message):
        import_policy(copy(MLP).set(key, value).checkpoint)


@pytest.mark.parametrize("key", ["a2c_network.actor_cnn.0.weight", "a2c_network.extrinsics.0.weight"])
def test_weights_of_another_network_are_refused(copy, key):
    run = copy(MLP).change_weights(lambda saved: saved["model"].update({key: torch.ones(2, 2)}))
    with pytest.raises(InputError, match="live module"):
        import_policy(run.checkpoint)
