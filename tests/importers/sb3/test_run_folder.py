"""Finding the model, its statistics and its configuration among what a run left on disk."""

import pickle
import shutil
import zipfile
from collections import OrderedDict

import numpy as np
import pytest
import yaml
from gymnasium import spaces
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.callbacks import CheckpointCallback
from torch import nn

import policyport
from policyport import InputError, import_policy
from tests.importers.sb3.runs import (
    ROWS,
    assert_acts_as,
    eager_agent,
    members,
    noise_env,
    normalized,
    save,
    trained,
    write_zip,
)


def zoo_config(**values):
    """As the zoo dumps it, Python tags and all."""
    values |= {"n_timesteps": 1e5, "policy": "MlpPolicy", "policy_kwargs": {"activation_fn": nn.Tanh, "pi": (8, 8)}}
    return yaml.dump(OrderedDict(sorted(values.items())))


def normalizer_of(policy):
    return next(setting.value for setting in policy.source.settings if setting.name == "normalizer")


@pytest.mark.parametrize(
    ("name", "statistics"),
    [
        ("Pendulum-v1", "Pendulum-v1/vecnormalize.pkl"),
        ("best_model", "Pendulum-v1/vecnormalize.pkl"),
        ("rl_model_500_steps", "Pendulum-v1/vecnormalize.pkl"),
        ("ppo-Pendulum-v1", "vec_normalize.pkl"),
        ("model", "model_vecnormalize.pkl"),
        ("model", "stats.pkl"),
        ("model", "env_stats"),
        ("Model.v1.2", "VecNormalize.PKL"),
    ],
)
def test_statistics_are_found_without_being_named(name, statistics, normalized_ppo, tmp_path):
    policy = import_policy(save(normalized_ppo, tmp_path, name, statistics))
    assert normalizer_of(policy) == statistics.split("/")[-1]
    assert_acts_as(eager_agent(policy), normalized_ppo, steps=3)


def test_each_save_of_a_checkpoint_callback_gets_its_own_statistics(tmp_path):
    model = SAC("MlpPolicy", normalized(noise_env()), buffer_size=60, policy_kwargs={"net_arch": [8]})
    model.learn(12 * ROWS, CheckpointCallback(1, str(tmp_path), save_vecnormalize=True, save_replay_buffer=True))
    model.get_env().save(tmp_path / "vecnormalize.pkl")
    assert normalizer_of(import_policy(tmp_path / "rl_model_3_steps.zip")) == "rl_model_vecnormalize_3_steps.pkl"
    assert normalizer_of(import_policy(tmp_path / "rl_model_33_steps.zip")) == "rl_model_vecnormalize_33_steps.pkl"
    with pytest.raises(InputError, match=r"several checkpoints: rl_model_36_steps\.zip"):
        import_policy(tmp_path)
    (tmp_path / "vecnormalize.pkl").unlink()
    with pytest.raises(InputError, match="named for other saves"):
        import_policy(save(model, tmp_path, "final", statistics=None))


def test_statistics_named_after_another_zip_are_not_this_ones(normalized_ppo, plain_ppo, tmp_path):
    first, second = (save(normalized_ppo, tmp_path, name, f"{name}_norm.pkl") for name in ("ppo", "ppo_2"))
    assert [normalizer_of(import_policy(path)) for path in (first, second)] == ["ppo_norm.pkl", "ppo_2_norm.pkl"]
    assert normalizer_of(import_policy(save(plain_ppo, tmp_path, "plain"))) == "none"


def test_several_fitting_statistics_are_the_users_to_choose_from(normalized_ppo, tmp_path):
    path = save(normalized_ppo, tmp_path)
    shutil.copy(tmp_path / "vecnormalize.pkl", tmp_path / "vec_normalize.pkl")
    with pytest.raises(InputError, match=r"Several statistics.*vec_normalize\.pkl.*vecnormalize\.pkl.*--normalizer"):
        import_policy(path)
    assert normalizer_of(import_policy(path, normalizer=str(tmp_path / "vec_normalize.pkl"))) == "vec_normalize.pkl"


@pytest.mark.parametrize(
    "normalize",
    [True, "dict(norm_obs=True, norm_reward=False)", "{'norm_reward': False}", {"norm_obs": True}, "True"],
    ids=str,
)
def test_a_config_that_says_normalised_needs_its_statistics(normalize, plain_ppo, tmp_path):
    (tmp_path / "config.yml").write_text(zoo_config(normalize=normalize))
    with pytest.raises(InputError, match=r"config\.yml says that it was trained behind VecNormalize"):
        import_policy(save(plain_ppo, tmp_path))


@pytest.mark.parametrize(
    "normalize", [False, None, "dict(norm_obs = False)", "{'norm_obs': False}", {"norm_obs": False}], ids=str
)
def test_a_config_that_normalises_no_observation_needs_none(normalize, tmp_path):
    model = trained(PPO, "MlpPolicy", normalized(noise_env(), norm_obs=False))
    (tmp_path / "config.yml").write_text(zoo_config(normalize=normalize))
    assert_acts_as(eager_agent(import_policy(save(model, tmp_path, statistics=None))), model, steps=2)
    assert "rewards only" in normalizer_of(import_policy(save(model, tmp_path)))


def test_a_zip_that_lost_its_statistics_is_refused_without_any_config(normalized_ppo, tmp_path):
    off_policy = trained(SAC, "MlpPolicy", normalized(noise_env(spaces.Box(-np.inf, np.inf, (5,), np.float64))))
    for model in (normalized_ppo, off_policy):
        path = save(model, tmp_path, statistics=None)
        with pytest.raises(InputError, match="last observations show that it was trained behind VecNormalize"):
            import_policy(path)
        assert normalizer_of(import_policy(path, normalizer="none")) == "none"


def test_a_zip_that_cannot_show_whether_it_was_normalised_says_so(plain_ppo, tmp_path):
    path = save(
        trained(SAC, "MlpPolicy", normalized(noise_env()), policy_kwargs={"net_arch": [4]}), tmp_path, "sac", None
    )
    (left,) = import_policy(path).source.left_to_caller
    assert left.startswith("VecNormalize, if training used it")
    assert not import_policy(path, normalizer="none").source.left_to_caller
    assert not import_policy(save(plain_ppo, tmp_path)).source.left_to_caller
    (tmp_path / "config.yml").write_text(zoo_config())
    assert not import_policy(path).source.left_to_caller


def test_stray_statistics_are_neither_used_nor_ignored(normalized_ppo, plain_ppo, tmp_path):
    normalized_ppo.get_env().save(tmp_path / "vecnormalize.pkl")
    with pytest.raises(InputError, match="training did not normalise"):
        import_policy(save(plain_ppo, tmp_path))


def test_the_manifest_names_the_wrappers_that_stay_with_the_caller(plain_ppo, tmp_path):
    wrappers = ["sb3_contrib.common.wrappers.TimeFeatureWrapper", {"rl_zoo3.wrappers.HistoryWrapper": {"horizon": 2}}]
    (tmp_path / "Pendulum-v1").mkdir()
    (tmp_path / "Pendulum-v1/config.yml").write_text(zoo_config(env_wrapper=wrappers))
    source = import_policy(save(plain_ppo, tmp_path, "Pendulum-v1")).source
    assert "TimeFeatureWrapper" in source.left_to_caller[0]
    assert "HistoryWrapper {'horizon': 2}" in source.left_to_caller[1]
    assert set(source.files) == {"Pendulum-v1.zip", "config.yml"}
    assert str(tmp_path) not in source.model_dump_json()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(encoding, plain_ppo, tmp_path):
    (tmp_path / "Config.YML").write_text(zoo_config(normalize=True), encoding, newline="\r\n")
    with pytest.raises(InputError, match="trained behind VecNormalize"):
        import_policy(save(plain_ppo, tmp_path))


def unpacked(path):
    with zipfile.ZipFile(path) as archive:
        archive.extractall(path.with_suffix(""))
    return path.with_suffix("")


def only_unpacked(path):
    folder = unpacked(path)
    path.unlink()
    return folder


def zipped_again(path):
    contents = {f"model/{name}": data for name, data in members(path).items()} | {"__MACOSX/model/._data": b"x"}
    return write_zip(path, contents, zipfile.ZIP_DEFLATED)


def hub_repository(path):
    """The hub keeps the zip and its unpacked copy side by side."""
    return unpacked(path).parent


WAYS_TO_POINT = {
    "its folder": lambda path: path.parent,
    "no suffix": lambda path: str(path.with_suffix("")),
    "upper-case suffix": lambda path: path.rename(path.with_suffix(".ZIP")),
    "unpacked": only_unpacked,
    "the folder around it unpacked": lambda path: only_unpacked(path).parent,
    "its unpacked weights": lambda path: only_unpacked(path) / "policy.pth",
    "zipped again": zipped_again,
    "a hub repository": hub_repository,
}


@pytest.mark.parametrize("way", WAYS_TO_POINT)
def test_every_way_to_point_at_a_model_finds_it_and_its_statistics(way, normalized_ppo, tmp_path):
    policy = import_policy(WAYS_TO_POINT[way](save(normalized_ppo, tmp_path / "walker")))
    assert policy.source.name == "walker"
    assert_acts_as(eager_agent(policy), normalized_ppo, steps=2)


def test_a_zoo_run_folder_with_several_saves_asks_which(normalized_ppo, tmp_path):
    for name in ("best_model", "rl_model_500_steps", "Pendulum-v1"):
        save(normalized_ppo, tmp_path / "Pendulum-v1_1", name, "Pendulum-v1/vecnormalize.pkl")
    with pytest.raises(InputError, match="several checkpoints"):
        import_policy(tmp_path / "Pendulum-v1_1")


def test_a_relative_path_finds_the_same_files(normalized_ppo, tmp_path, monkeypatch):
    save(normalized_ppo, tmp_path)
    monkeypatch.chdir(tmp_path)
    assert normalizer_of(import_policy("model.zip")) == normalizer_of(import_policy(".")) == "vecnormalize.pkl"


def test_optimiser_state_and_replay_buffers_are_never_read(normalized_ppo, tmp_path):
    path = save(normalized_ppo, tmp_path)
    write_zip(path, members(path) | {"policy.optimizer.pth": bytes(200 << 20)}, zipfile.ZIP_DEFLATED)
    (tmp_path / "replay_buffer.pkl").write_bytes(pickle.dumps([1])[:-1] + b"damaged")
    assert_acts_as(eager_agent(policyport.import_policy(path)), normalized_ppo, steps=2)


def test_the_best_model_does_not_take_the_statistics_of_a_run_below_it(normalized_ppo, tmp_path):
    save(normalized_ppo, tmp_path / "another_run")
    with pytest.raises(InputError, match="has no statistics"):
        import_policy(save(normalized_ppo, tmp_path, "best_model", statistics=None))
