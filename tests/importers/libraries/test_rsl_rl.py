import numpy as np
import pytest
import torch

from policyport import InputError, import_policy
from policyport.contract import spaces
from policyport.contract.actions import StepOptions
from tests.importers.libraries.replay import RECORDED, assert_replays, eager_agent, replay


def origins(policy):
    return {setting.name: setting.origin for setting in policy.source.settings}


def test_the_activation_is_asked_for_and_never_guessed(copy):
    run = copy("rsl_rl-2.3-mlp")
    assert origins(import_policy(run.checkpoint))["activation"] == "agent.yaml: policy.activation"
    elsewhere = run.config.rename(run.folder.parent / "settings.txt")
    with pytest.raises(InputError, match=r"no agent\.yaml .* --activation elu"):
        import_policy(run.checkpoint)
    assert_replays(eager_agent(import_policy(run.checkpoint, activation="LeakyReLU")), run.folder)
    assert_replays(eager_agent(import_policy(run.checkpoint, config=elsewhere)), run.folder)


def test_a_config_as_windows_saves_it_reads_the_same(copy):
    run = copy("rsl_rl-4.0-gru")
    text = run.config.read_text().replace("hidden_dims:", "hidden_dims: !!python/tuple").replace("\n", "\r\n")
    run.config.unlink()
    (run.folder / "Agent.YML").write_bytes(text.encode("utf-8-sig"))
    assert_replays(eager_agent(import_policy(run.checkpoint.rename(run.folder / "MODEL_1.PT"))), run.folder)


def test_two_configs_that_differ_are_the_users_to_choose(copy):
    run = copy("rsl_rl-2.3-mlp")
    (run.folder / "agent.yaml").write_text("policy: {activation: tanh}")
    with pytest.raises(InputError, match="Choose one with --config"):
        import_policy(run.checkpoint)


def test_the_older_form_of_config_describes_a_newer_checkpoint(copy):
    run = copy("rsl_rl-4.0-gru").set("actor", {}).set("policy", {"activation": "swish", "actor_hidden_dims": [6, 4]})
    assert_replays(eager_agent(import_policy(run.checkpoint)), run.folder)


@pytest.mark.parametrize("name", ["rsl_rl-6.1-mlp", "rsl_rl-6.1-squashed", "rsl_rl-6.1-beta"])
def test_the_runs_action_clip_is_applied_unless_switched_off(copy, name):
    run = copy(name).set("clip_actions", 0.3)
    made, unclipped = replay(eager_agent(import_policy(run.checkpoint)), run.folder)
    assert np.abs(unclipped).max() > 0.3
    np.testing.assert_allclose(made, unclipped.clip(-0.3, 0.3), atol=2e-5)
    assert_replays(eager_agent(import_policy(run.checkpoint, options={"clip_actions": "none"})), run.folder)


@pytest.mark.parametrize(
    ("name", "key", "to_std"),
    [("rsl_rl-2.3-mlp", "std", abs), ("rsl_rl-5.0-lstm", "distribution.log_std_param", torch.exp)],
)
def test_sampling_uses_the_saved_noise(name, key, to_std):
    saved = next(iter(torch.load(RECORDED / name / "model_1.pt").values()))
    policy = import_policy(RECORDED / name).with_options(StepOptions(sample=True))
    ports = {port.name: torch.from_numpy(port.zeros(1)) for port in policy.input_ports()}
    moved = policy(ports | {"noise": torch.ones(1, 2)})["action"] - policy(ports)["action"]
    torch.testing.assert_close(moved[0], to_std(saved[key]))


def test_a_frame_stack_moves_into_the_state():
    folder = RECORDED / "rsl_rl-2.3-mlp"
    stacked = import_policy(folder, frame_stack=5, frame_order="newest_first", frame_padding="repeat")
    agent, frames = eager_agent(stacked), np.float32([[0.5], [-1], [2]])
    actions = [agent.act(frame) for frame in frames]
    np.testing.assert_allclose(actions[-1], eager_agent(import_policy(folder)).act([2, -1, 0.5, 0.5, 0.5]), atol=1e-5)


def test_without_a_noise_parameter_the_last_layer_is_ambiguous(copy):
    run = copy("rsl_rl-3.3-state-std")
    run.config.unlink()
    with pytest.raises(InputError, match="either the actions or two numbers for each"):
        import_policy(run.checkpoint, activation="elu")
    told = import_policy(
        run.checkpoint, activation="elu", options={"distribution": "HeteroscedasticGaussianDistribution"}
    )
    assert_replays(eager_agent(told), run.folder)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("policy.activation", "snake", "Unknown activation 'snake'"),
        ("policy.activation", ["elu"], "sets policy.activation to"),
        ("policy.activation", "crelu", "ReLU in rsl_rl 1.x and CELU"),
        ("policy.class_name", "my.module:TanhActorCritic", "none of the library's own"),
        ("policy.actor_hidden_dims", [6, 5], r"the checkpoint's layers are \[6, 4\]"),
        ("clip_actions", -1, "sets clip_actions to -1"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(copy, key, value, message):
    with pytest.raises(InputError, match=message):
        import_policy(copy("rsl_rl-2.3-mlp").set(key, value).checkpoint)


def test_a_config_that_is_a_git_lfs_pointer_is_named_as_one(copy):
    run = copy("rsl_rl-2.3-mlp")
    run.config.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    with pytest.raises(InputError, match="git lfs pull"):
        import_policy(run.checkpoint)


def put(section, key, value):
    return lambda saved: (saved[section] if section else saved).update({key: value})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (put("model_state_dict", "estimator.0.weight", torch.ones(2, 2)), "no place for: estimator.0.weight"),
        (put("model_state_dict", "actor.1.weight", torch.ones(6)), "no place for: actor.1.weight"),
        (put("", "encoder_state_dict", {"0.weight": torch.ones(2, 2)}), "also holds encoder_state_dict"),
        (put("model_state_dict", "privileged_encoder.0.weight", torch.ones(2, 2)), "no place for: privileged_encoder"),
        (put("model_state_dict", "obs_scaler.mean", torch.ones(5)), "no place for: obs_scaler.mean"),
        (put("", "obs_rms", {"mean": np.ones(5)}), "also holds obs_rms"),
        (put("", "obs_normalizer", torch.nn.Identity()), "also holds obs_normalizer"),
        (put("", "obs_norm_state_dict", None), "says that observations were normalised"),
        (put("", "obs_norm_state_dict", "text"), "where the weights should be"),
        (put("obs_norm_state_dict", "_mean", torch.ones(1, 9)), "has shape"),
        (put("model_state_dict", "actor.2.bias", torch.full((4,), torch.nan)), "NaN"),
        (put("model_state_dict", "actor.2.bias", print), "where actor.2.bias should be"),
    ],
)
def test_weights_that_cannot_all_be_used_are_refused(copy, change, message):
    with pytest.raises(InputError, match=message):
        import_policy(copy("rsl_rl-2.3-mlp").change_weights(change).checkpoint)


@pytest.mark.parametrize("option", ["observation_space", "action_space"])
def test_a_space_of_another_size_is_refused(option):
    with pytest.raises(InputError, match=r"does not fit Box\(\[7\]"):
        import_policy(RECORDED / "rsl_rl-2.3-mlp", **{option: spaces.Box(shape=(7,))})
