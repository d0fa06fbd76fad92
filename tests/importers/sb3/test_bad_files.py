"""Each kind of bad input gets one InputError that names its cause, and no file runs code."""

import functools
import json
import pickle
import random
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import FlattenExtractor
from torch import nn

from policyport import InputError, import_policy
from tests.importers.readers.damage import Trap, damaged
from tests.importers.sb3.runs import (
    assert_acts_as,
    eager_agent,
    edit,
    members,
    noise_env,
    normalized,
    save,
    trained,
    write_zip,
)

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12345\n"


class OwnPolicy(ActorCriticPolicy):
    pass


class OwnExtractor(FlattenExtractor):
    pass


class Swish(nn.SiLU):
    pass


def with_members(**changed):
    def change(path):
        contents = members(path) | {name.replace("_pth", ".pth"): data for name, data in changed.items()}
        write_zip(path, {name: data for name, data in contents.items() if data is not None})

    return change


def with_weights(change):
    return lambda path: edit(path, weights=change)


def with_fields(**fields):
    return lambda path: edit(path, **fields)


def beside(name, data):
    return lambda path: path.with_name(name).write_bytes(data)


def with_statistics(change):
    def rewrite(path):
        statistics = pickle.loads(path.with_name("vecnormalize.pkl").read_bytes())
        change(statistics)
        statistics.class_attributes = statistics.returns = None
        path.with_name("vecnormalize.pkl").write_bytes(pickle.dumps(statistics))

    return rewrite


def other_statistics(space):
    return lambda path: normalized(noise_env(space)).save(path.with_name("vecnormalize.pkl"))


def flip_a_weight_bit(path):
    data = bytearray(path.read_bytes())
    data[data.index(members(path)["policy.pth"][:4096]) + 20_000] ^= 1
    path.write_bytes(data)


def drop(*keys):
    return with_weights(lambda state: [state.pop(key) for key in keys])


HIDDEN = "mlp_extractor.policy_net"
FAULTS = {
    "missing": (Path.unlink, "There is no file"),
    "empty": (beside("model.zip", b""), "is empty"),
    "truncated": (lambda path: path.write_bytes(path.read_bytes()[:-200]), "truncated"),
    "bit rot": (flip_a_weight_bit, "damaged"),
    "text": (beside("model.zip", b"just some notes"), "is not a checkpoint"),
    "web page": (beside("model.zip", b"\n<!DOCTYPE html><html>"), "a web page"),
    "lfs pointer": (beside("model.zip", LFS_POINTER), "Git LFS pointer"),
    "another zip": (lambda path: write_zip(path, {"notes.txt": "hello"}), r"a zip of notes\.txt"),
    "zip in a zip": (lambda path: write_zip(path, {"run/model.zip": path.read_bytes()}), "Unpack it"),
    "tensorflow": (
        lambda path: write_zip(path, dict.fromkeys(["data", "parameters", "parameter_list"], "")),
        "TensorFlow",
    ),
    "only the weights": (lambda path: path.write_bytes(members(path)["policy.pth"]), "Pass the whole zip"),
    "escaping member": (lambda path: write_zip(path, members(path) | {"../x": "x"}), "outside the archive"),
    "statistics packed in": (lambda path: write_zip(path, members(path) | {"stats.pkl": "x"}), "Unpack it"),
    "no weights": (with_members(policy_pth=None), r"has no policy\.pth"),
    "no data": (with_members(data=None), "has no data"),
    "data is not json": (with_members(data="{"), "not the JSON"),
    "data is a list": (with_members(data="[]"), "names no policy class"),
    "data nests deeply": (with_members(data="[" * 100_000 + "]" * 100_000), "not the JSON"),
    "weights are a plain pickle": (with_members(policy_pth=pickle.dumps({})), "something other than weights"),
    "a weight is text": (with_weights(lambda state: state.update({"action_net.bias": "x"})), "where action_net.bias"),
    "nan weight": (with_weights(lambda state: state["action_net.weight"][0].fill_(np.nan)), "holds NaN"),
    "extra weight": (with_weights(lambda state: state.update(gate=torch.ones(3))), "no place for: gate"),
    "extractor weight": (
        with_weights(lambda state: state.update({"features_extractor.gain": torch.ones(5)})),
        "no place for: features_extractor.gain",
    ),
    "second extractor differs": (
        with_weights(lambda state: state.update({"pi_features_extractor.gain": torch.ones(5)})),
        "no place for: pi_features_extractor.gain",
    ),
    "missing bias": (drop(f"{HIDDEN}.2.bias"), r"has no weight mlp_extractor\.policy_net\.2\.bias"),
    "missing layer": (drop(f"{HIDDEN}.2.weight", f"{HIDDEN}.2.bias"), r"net_arch calls for \[64, 64\]"),
    "other observations": (with_fields(action_space=spaces.Discrete(9)), r"call for \[9, 64\]"),
    "huge space": (with_fields(action_space=spaces.Discrete(10**11)), "past the limit"),
    "unknown space": (with_fields(observation_space=spaces.Text(5)), "<Text>, not a Box"),
    "own policy": (with_fields(policy_class=OwnPolicy), r"OwnPolicy.*import_policy\(model\)"),
    "own extractor": (with_fields(policy_kwargs={"features_extractor_class": OwnExtractor}), "OwnExtractor.*live"),
    "own activation": (with_fields(policy_kwargs={"activation_fn": Swish}), "Swish.*--activation"),
    "bad activation": (with_fields(policy_kwargs={"activation_fn": functools.partial(nn.ELU, x=1)}), "activation_fn"),
    "unknown argument": (with_fields(policy_kwargs={"gain": 2}), "'gain'"),
    "statistics of another size": (other_statistics(spaces.Box(-1, 1, (7,))), r"shape \[7\].*shape \[5\]"),
    "statistics that broadcast": (other_statistics(spaces.Box(-1, 1, (1,))), r"shape \[1\].*shape \[5\]"),
    "statistics of a dict": (other_statistics(spaces.Dict(a=spaces.Box(-1, 1, (5,)))), r"normalises obs\.a"),
    "nan statistics": (with_statistics(lambda found: found.obs_rms.var.fill(np.nan)), "NaN"),
    "statistics without a mean": (with_statistics(lambda found: delattr(found.obs_rms, "mean")), "not a VecNormalize"),
    "statistics are a list": (beside("vecnormalize.pkl", pickle.dumps([1, 2])), "not a saved VecNormalize"),
    "empty statistics": (beside("vecnormalize.pkl", b""), "is empty"),
    "lfs statistics": (beside("vecnormalize.pkl", LFS_POINTER), "Git LFS pointer"),
    "lfs config": (beside("config.yml", LFS_POINTER), "Git LFS pointer"),
    "config is not yaml": (beside("config.yml", b"a: 1\nb: c: d"), "not YAML at line 2"),
    "config is a list": (beside("config.yml", b"- 1"), "not a run's settings"),
    "config is unclear": (beside("config.yml", b"normalize: sometimes"), "gives normalize as 'sometimes'"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_bad_input_names_its_cause(fault, normalized_ppo, tmp_path):
    spoil, message = FAULTS[fault]
    path = save(normalized_ppo, tmp_path)
    spoil(path)
    with pytest.raises(InputError, match=message):
        import_policy(path)


def test_an_activation_that_cannot_be_read_can_be_named(tmp_path):
    model = trained(PPO, "MlpPolicy", noise_env(), policy_kwargs={"activation_fn": lambda: nn.SiLU()})
    with pytest.raises(InputError, match="--activation"):
        import_policy(save(model, tmp_path))
    assert_acts_as(eager_agent(import_policy(tmp_path / "model.zip", activation="silu")), model, steps=2)


def test_code_beside_what_is_needed_is_neither_run_nor_a_reason_to_refuse(normalized_ppo, tmp_path):
    trap, path = Trap(tmp_path / "sprung"), save(normalized_ppo, tmp_path)
    edit(path, lr_schedule=trap, _last_obs=trap, policy_kwargs={"optimizer_class": trap})
    with_statistics(lambda found: setattr(found, "render_mode", trap))(path)
    (tmp_path / "config.yml").write_text(f"normalize: true\nx: !!python/object/apply:os.mkdir [{trap.path}]")
    assert_acts_as(eager_agent(import_policy(path)), normalized_ppo, steps=2)
    assert not trap.path.exists()


@pytest.mark.parametrize(
    "place",
    [
        lambda trap: with_fields(policy_class=trap),
        lambda trap: with_fields(observation_space=trap),
        lambda trap: with_fields(policy_kwargs=trap),
        lambda trap: with_fields(policy_kwargs={"activation_fn": trap}),
        lambda trap: with_weights(lambda state: state.update({"action_net.weight": trap})),
        lambda trap: beside("vecnormalize.pkl", pickle.dumps(trap)),
        lambda trap: with_statistics(lambda found: setattr(found.obs_rms, "mean", trap)),
    ],
)
def test_code_in_place_of_what_is_needed_is_refused_and_not_run(place, normalized_ppo, tmp_path):
    trap, path = Trap(tmp_path / "sprung"), save(normalized_ppo, tmp_path)
    place(trap)(path)
    with pytest.raises(InputError):
        import_policy(path)
    assert not trap.path.exists()


ODD_VALUES = [None, True, -1, 0, 2.5, float("nan"), 10**30, "x", b"x", [], [[1]], {}, {1: 2}, np.zeros(3), nn.ReLU]
FIELDS = ["policy_class", "policy_kwargs", "observation_space", "action_space", "_last_obs", "_last_original_obs"]
ARGUMENTS = ["net_arch", "activation_fn", "squash_output", "normalize_images", "features_extractor_class", "with_bias"]


def test_odd_values_anywhere_in_data_give_a_policy_or_a_message(normalized_ppo, tmp_path):
    path = save(normalized_ppo, tmp_path)
    original, refused = members(path), 0
    changes = [{field: value} for field in [*FIELDS, "replay_buffer_class", "exploration_rate"] for value in ODD_VALUES]
    changes += [{"policy_kwargs": {name: value}} for name in ARGUMENTS for value in ODD_VALUES]
    for change in changes:
        try:
            import_policy(edit(write_zip(path, original), **change))
        except InputError:
            refused += 1
    assert 0 < refused < len(changes)


def test_damaged_runs_give_a_policy_or_a_message(normalized_ppo, tmp_path):
    path, generator, refused = save(normalized_ppo, tmp_path), random.Random(0), 0
    (tmp_path / "config.yml").write_text("normalize: true\nframe_stack: 1\nenv_wrapper: [a.B, {c.D: {e: 1}}]\n")
    contents = members(path)
    contents["data"] = json.dumps(
        {name: value for name, value in json.loads(contents["data"]).items() if name in FIELDS}
    )
    write_zip(path, contents, zipfile.ZIP_STORED)
    for _ in range(400):
        name = generator.choice(["data", "policy.pth", "model.zip", "vecnormalize.pkl", "config.yml"])
        file = path if name in contents else tmp_path / name
        whole = file.read_bytes()
        if name in contents:
            data = contents[name] if name != "data" else contents[name].encode()
            write_zip(path, contents | {name: damaged(data, generator)})
        else:
            file.write_bytes(damaged(whole, generator))
        try:
            import_policy(path)
        except InputError:
            refused += 1
        file.write_bytes(whole)
    assert 100 < refused < 400
