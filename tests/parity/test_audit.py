"""Files that torch's own exporters wrote, in the ways that people write them."""

import io
import json
import warnings
import zipfile

import gymnasium
import numpy as np
import onnx
import pytest
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor, nn

from policyport import InputError, check_bundle
from policyport.contract import spaces
from policyport.models.blocks.layers import Normalizer, ToFloat
from policyport.models.blocks.recurrent import Recurrent
from tests.parity.planting import edited_onnx
from tests.parity.policies import POLICIES, WIDTH, chain, unbounded
from tests.parity.published import FOLDER

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")


class Function(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, *inputs):
        return self.function(*inputs)


def save(module, example, path, inputs=None, outputs=None, free=None):
    """`free` gives the batch axis of each input. Without it, an ONNX file takes only the example's shapes."""
    with warnings.catch_warnings(action="ignore"):
        if path.suffix == ".pt":
            torch.jit.trace(module, example, check_trace=False).save(path)
        else:
            axes = free and {name: {axis: "batch"} for name, axis in zip(inputs, free, strict=True)}
            torch.onnx.export(
                module, example, path, input_names=inputs, output_names=outputs, dynamic_axes=axes, dynamo=False
            )
    return path


def by_the_sb3_guide(policy, path):
    """The network alone, with its value and log-probability, on one observation."""
    module = Function(lambda obs: policy(obs, deterministic=True), policy)
    return save(module, (torch.randn(1, *policy.observation_space.shape),), path, ["input"])


def audit(path, source, tmp_path, **options):
    report = check_bundle(path, against=source, failures=tmp_path, **options)
    return report.verdicts[0], " ".join(report.notes)


def body(policy):
    return nn.Sequential(policy.network.trunk, policy.network.scores)


def plain(actions, name="plain", **options):
    return chain(name, unbounded(4), actions, [ToFloat()], 4, **options).deployed()


@pytest.mark.parametrize("suffix", [".onnx", ".pt"])
def test_the_sb3_guides_export_lacks_the_normaliser_and_the_clip(suffix, check, tmp_path):
    envs = VecNormalize(make_vec_env("Pendulum-v1", seed=0))
    model = PPO("MlpPolicy", envs, n_steps=64, n_epochs=1, seed=0, device="cpu").learn(64)
    with torch.no_grad():
        model.policy.action_net.weight.mul_(300)
    model.save(tmp_path / "model.zip")
    envs.save(tmp_path / "vecnormalize.pkl")

    file = by_the_sb3_guide(model.policy, tmp_path / f"guide{suffix}")
    status, out, _ = check(file, "--against", tmp_path / "model.zip", "--json")
    causes = json.loads(out)["reports"][0]["verdicts"][0]["likely_causes"]
    assert status == 1
    assert [cause.partition(":")[0] for cause in causes] == [
        "the observation normaliser is missing",
        "the action clip is missing",
    ]
    status, out, _ = check(file, "--against", tmp_path / "model.zip", "--normalizer", "none")
    assert (status, out.count("likely cause"), "action clip is missing" in out) == (1, 1, True)


@pytest.mark.skipif(not FOLDER.is_dir(), reason="needs the published policies")
def test_the_halfcheetah_export_by_the_guide_is_explained(check, tmp_path):
    source, box = FOLDER / "sb3-ppo-halfcheetah" / "model.zip", gymnasium.spaces.Box
    policy = ActorCriticPolicy(box(-np.inf, np.inf, (17,)), box(-1, 1, (6,)), lambda _: 0, [256, 256], nn.ReLU)
    policy.load_state_dict(torch.load(io.BytesIO(zipfile.ZipFile(source).read("policy.pth")), "cpu", weights_only=True))
    status, out, _ = check(by_the_sb3_guide(policy, tmp_path / "guide.onnx"), "--against", source)
    assert (status, out.count("likely cause")) == (1, 2)
    assert "normaliser is missing" in out
    assert "action clip is missing" in out


def test_a_correct_guide_export_passes_and_plays_episodes(check, tmp_path):
    model = PPO("MlpPolicy", "CartPole-v1", seed=0, device="cpu")
    model.save(tmp_path / "model.zip")
    file = by_the_sb3_guide(model.policy, tmp_path / "guide.onnx")
    status, out, _ = check(file, "--against", tmp_path / "model.zip", "--env", "CartPole-v1", "--episodes", 2)
    assert status == 0, out
    assert "one row at a time" in out
    assert "CartPole-v1, 2 episodes: onnx returns" in out


def torch_recurrent(policy, kind, layers):
    """torch's own layer with the policy's weights."""
    core = policy.network.core = Recurrent(kind, 4, WIDTH, layers).requires_grad_(False)
    layer = getattr(nn, kind.upper())(4, WIDTH, layers).requires_grad_(False)
    layer.load_state_dict({f"{k.split('.')[2]}_l{k.split('.')[1]}": 3 * x for k, x in core.state_dict().items()})
    core.load_state_dict({k: 3 * x for k, x in core.state_dict().items()})
    return policy.with_options(policy.options), layer


@pytest.mark.parametrize("suffix", [".onnx", ".pt"])
def test_a_two_layer_lstm_passes_with_its_own_memory_layout_unless_h_and_c_cross(suffix, tmp_path):
    policy, lstm = torch_recurrent(plain(unbounded(2), cell="lstm"), "lstm", 2)

    def export(crossed):
        def step(obs, c, h):
            y, (h, c) = lstm(obs[None], (h, c))
            return body(policy)(y[0]), *((h, c) if crossed else (c, h))

        example = (torch.randn(1, 4), torch.randn(2, 1, WIDTH), torch.randn(2, 1, WIDTH))
        names = ["obs", "c_in", "h_in"], ["actions", "c_out", "h_out"]
        return save(Function(step, lstm, body(policy)), example, tmp_path / f"lstm{suffix}", *names, (0, 1, 1))

    verdict, notes = audit(export(crossed=False), policy, tmp_path)
    assert verdict.passed, verdict.reason
    assert verdict.drift.state < 1e-3
    assert "one row" not in notes
    verdict, _ = audit(export(crossed=True), policy, tmp_path)
    assert verdict.likely_causes == ("the LSTM's h and c are swapped",)


def test_a_gru_node_with_linear_before_reset_flipped_is_named(tmp_path):
    policy, gru = torch_recurrent(plain(unbounded(2), cell="gru"), "gru", 1)

    def step(obs, h):
        y, h = gru(obs, h)
        return body(policy)(y[0]), h

    example = (torch.randn(1, 1, 4), torch.randn(1, 1, WIDTH))
    file = save(Function(step, gru, body(policy)), example, tmp_path / "gru.onnx", ["x", "y"], free=(1, 1))
    assert audit(file, policy, tmp_path)[0].passed

    model = onnx.load(file)
    (node,) = (node for node in model.graph.node if node.op_type == "GRU")
    next(x for x in node.attribute if x.name == "linear_before_reset").i = 0
    onnx.save(model, file)
    assert "linear_before_reset" in audit(file, policy, tmp_path)[0].likely_causes[0]


@pytest.mark.parametrize(
    ("name", "kept", "cause"),
    [
        ("episode_starts", lambda flag: 1 - flag, None),
        ("x", lambda flag: 1 - flag, None),
        ("not_done", lambda flag: flag, None),
        ("episode_starts", lambda flag: 1 - flag.max(), "a reset leaks between rows"),
        ("episode_starts", lambda flag: 1 - 0 * flag, ""),
    ],
)
def test_a_files_own_reset_flag_must_clear_its_row_and_no_other(name, kept, cause, tmp_path):
    policy, gru = torch_recurrent(plain(unbounded(2), cell="gru"), "gru", 1)

    def step(obs, h, flag):
        y, h = gru(obs[None], h * kept(flag).view(1, -1, 1))
        return body(policy)(y[0]), h

    module, example = Function(step, gru, body(policy)), (torch.randn(1, 4), torch.randn(1, 1, WIDTH), torch.zeros(1))
    file = save(module, example, tmp_path / "x.onnx", ["obs", "h", name], free=(0, 1, 0))
    verdict, _ = audit(file, policy, tmp_path)
    assert verdict.status == ("passed" if cause is None else "failed"), verdict.reason
    assert cause is None or verdict.likely_causes[0].startswith(cause)


def test_memory_may_be_packed_into_one_tensor_in_another_order(tmp_path):
    policy, lstm = torch_recurrent(plain(unbounded(2), cell="lstm"), "lstm", 2)

    def step(obs, state):
        y, cells = lstm(obs[None], state.view(-1, 2, 2, WIDTH).permute(1, 2, 0, 3).contiguous().unbind(0))
        return body(policy)(y[0]), torch.stack(cells).permute(2, 0, 1, 3).flatten(1)

    example = (torch.randn(3, 4), torch.randn(3, 4 * WIDTH))
    assert audit(save(Function(step, lstm, body(policy)), example, tmp_path / "x.pt"), policy, tmp_path)[0].passed


@pytest.mark.parametrize(
    "names", [("action_mean", "action"), ("value", "out"), ("action_log_std", "y"), ("deterministic_action", "action")]
)
def test_the_action_is_told_from_other_outputs_of_its_size(names, tmp_path):
    policy = plain(unbounded(2))
    module = Function(lambda x: (x[:, :2], body(policy)(x)), body(policy))
    file = save(module, (torch.randn(1, 4),), tmp_path / "x.onnx", ["noise"], names)
    assert audit(file, policy, tmp_path)[0].passed


def test_a_wrong_choice_fails_beside_right_logits(tmp_path):
    policy = plain(spaces.Discrete(n=3))
    module = Function(lambda x: (body(policy)(x), body(policy)(x).argmin(1)), body(policy))
    file = save(module, (torch.randn(1, 4),), tmp_path / "x.onnx", ["obs"], ["action_logits", "y"])
    assert audit(file, policy, tmp_path)[0].status == "failed"


def test_a_file_saved_in_training_mode_runs_with_its_dropout(tmp_path):
    policy = plain(unbounded(2))
    for training, status in ((False, "passed"), (True, "failed")):
        torch.jit.script(nn.Sequential(nn.Dropout(0.1).train(training), body(policy))).save(tmp_path / "x.pt")
        assert audit(tmp_path / "x.pt", policy, tmp_path)[0].status == status


def test_a_mean_rounded_to_float32_is_named(tmp_path):
    mean, std = np.full(4, 1.1), np.array([1e-5, 1, 1, 1])
    policy = chain("flat", unbounded(4), unbounded(2), [Normalizer.from_statistics(mean, std, None)], 4).deployed()
    module = Function(lambda x: body(policy)((x - 1.1) / torch.tensor(std).float()), body(policy))
    verdict, _ = audit(save(module, (torch.randn(1, 4),), tmp_path / "x.onnx"), policy, tmp_path)
    assert "mean is rounded to float32" in verdict.likely_causes[0]


class HiddenMemory(nn.Module):
    def __init__(self, lstm, actor):
        super().__init__()
        self.lstm, self.actor = lstm, actor
        self.register_buffer("h", torch.zeros(1, 1, WIDTH))
        self.register_buffer("c", torch.zeros(1, 1, WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        y, (h, c) = self.lstm(x.unsqueeze(0), (self.h, self.c))
        self.h[:] = h
        self.c[:] = c
        return self.actor(y.squeeze(0))


def test_memory_hidden_in_buffers_passes_and_its_onnx_conversion_is_frozen(tmp_path):
    policy, lstm = torch_recurrent(plain(unbounded(2), cell="lstm"), "lstm", 1)
    scripted = torch.jit.script(HiddenMemory(lstm, body(policy)))
    scripted.save(tmp_path / "hidden.pt")
    assert audit(tmp_path / "hidden.pt", policy, tmp_path)[0].passed

    frozen = Function(lambda obs: body(policy)(lstm(obs[None])[0][0]), lstm, body(policy))
    verdict, _ = audit(save(frozen, (torch.randn(1, 4),), tmp_path / "frozen.onnx"), policy, tmp_path)
    assert "the memory is frozen" in verdict.likely_causes[0]


class Smoothed(nn.Module):
    def __init__(self, actor):
        super().__init__()
        self.actor = actor
        self.register_buffer("last", torch.zeros(1, 2))

    def forward(self, x: Tensor) -> Tensor:
        self.last[:] = self.actor(x) + 0.1 * self.last
        return self.last.clone()


def test_memory_that_the_source_lacks_fails(tmp_path):
    policy = plain(unbounded(2))
    torch.jit.script(Smoothed(body(policy))).save(tmp_path / "smoothed.pt")
    assert audit(tmp_path / "smoothed.pt", policy, tmp_path)[0].status == "failed"


def two_keys():
    observations = spaces.Dict(spaces={"goal": unbounded(3), "position": unbounded(3)})
    return chain("two", observations, unbounded(2), [ToFloat(), ToFloat()], 6).deployed()


def test_ports_are_matched_by_name_then_by_order_or_by_option(tmp_path):
    policy = two_keys()
    module = Function(lambda p, g: (p[:, :2], body(policy)(torch.cat([g, p], 1))), body(policy))

    def export(inputs, outputs):
        return save(module, (torch.randn(1, 3), torch.randn(1, 3)), tmp_path / "two.onnx", inputs, outputs, (0, 0))

    assert audit(export(["Position", "obs/goal:0"], ["debug", "action"]), policy, tmp_path)[0].passed
    nameless = export(["a", "b"], ["c", "d"])
    verdict, notes = audit(nameless, policy, tmp_path, ports={"action": "d"})
    assert verdict.likely_causes == ("the inputs obs.goal and obs.position are swapped",)
    assert "obs.goal=a obs.position=b action=d" in notes
    assert audit(nameless, policy, tmp_path, ports={"action": "d", "obs.goal": "b"})[0].passed
    for ports, words in (({"action": "e"}, "no free output 'e'"), ({"goal": "a"}, "no port 'goal'")):
        with pytest.raises(InputError, match=words):
            audit(nameless, policy, tmp_path, ports=ports)


class TakesDict(nn.Module):
    def __init__(self, actor):
        super().__init__()
        self.actor = actor

    def forward(self, observation: dict[str, Tensor]) -> Tensor:
        return self.actor(torch.cat([observation["goal"], observation["position"]], 1))


def test_torchscript_may_take_a_dict(tmp_path):
    torch.jit.script(TakesDict(body(two_keys()))).save(tmp_path / "dict.pt")
    assert audit(tmp_path / "dict.pt", two_keys(), tmp_path)[0].passed


def test_float_images_with_channels_first_are_fed_as_the_file_wants(tmp_path):
    policy = POLICIES["pixels"]().deployed()
    network = nn.Sequential(policy.network.features.layers[0], body(policy))

    def export(divisor):
        module = Function(lambda x: network(x / divisor), network)
        return save(module, (torch.rand(1, 3, 32, 32),), tmp_path / "cnn.onnx", ["image"], ["q"], (0,))

    verdict, notes = audit(export(255), policy, tmp_path)
    assert (verdict.status, "scores" in verdict.outputs) == ("passed", True)
    assert "the transpose of obs" in notes
    assert "the argmax" in notes
    assert "not divided by 255" in audit(export(1), policy, tmp_path)[0].likely_causes[0]


@pytest.mark.parametrize("seed", range(3))
def test_a_small_fault_is_found_in_a_file_that_shows_only_its_choice(seed, tmp_path):
    policy, other = (plain(spaces.Discrete(n=2), seed=seed) for _ in range(2))
    other.network.trunk[0].weight.mul_(1.01)
    for network, status in ((body(policy), "passed"), (body(other), "failed")):
        file = save(Function(lambda x, n=network: n(x).argmax(1), network), (torch.randn(1, 4),), tmp_path / "x.pt")
        assert audit(file, policy, tmp_path)[0].status == status


def test_an_action_that_never_moves_is_inconclusive_unless_the_scores_show(tmp_path):
    policy = plain(spaces.Discrete(n=3))
    policy.network.scores.bias[1] += 100
    module, example = Function(lambda x: body(policy)(x).argmax(1), body(policy)), (torch.randn(1, 4),)

    report = check_bundle(save(module, example, tmp_path / "x.pt"), against=policy)
    assert (report.status, report.passed) == ("inconclusive", False)
    assert audit(save(module, example, tmp_path / "x.onnx"), policy, tmp_path)[0].passed


def test_a_fixed_batch_fails_unless_it_is_one_row_or_is_accepted(tmp_path):
    policy = plain(unbounded(2))
    for rows, fixed_batch, status in ((1, False, "passed"), (8, False, "failed"), (8, True, "passed")):
        file = save(body(policy), (torch.randn(rows, 4),), tmp_path / "x.onnx")
        assert audit(file, policy, tmp_path, fixed_batch=fixed_batch)[0].status == status

    viewed = Function(lambda x: body(policy)(x.view(len(x), -1)), body(policy))
    file = save(viewed, (torch.randn(1, 4),), tmp_path / "x.onnx", ["obs"], free=(0,))
    assert "batch size is baked in" in audit(file, policy, tmp_path)[0].likely_causes[0]


def test_a_file_for_other_inputs_is_inconclusive_and_exits_1(bundle_of, check, tmp_path):
    file = save(nn.Linear(5, 3), (torch.randn(1, 5),), tmp_path / "x.onnx", ["obs"])
    status, out, _ = check(file, "--against", bundle_of("clipped"))
    assert (status, "inconclusive" in out, "no input fits" in out) == (1, True, True)


def test_our_file_passes_after_an_optimiser_took_its_scores(bundle_of, tmp_path):
    def rename(model):
        for node in model.graph.node:
            for names in (node.input, node.output):
                names[:] = ["fused" if name == "scores" else name for name in names]

    (tmp_path / "x.onnx").write_bytes(edited_onnx(bundle_of("masked_lstm"), rename))
    assert audit(tmp_path / "x.onnx", bundle_of("masked_lstm"), tmp_path)[0].passed


def test_a_model_file_can_be_the_source(tmp_path):
    network, other = (body(plain(unbounded(2), seed=seed)) for seed in range(2))
    source = save(network, (torch.randn(1, 4),), tmp_path / "source.pt")
    for module, status in ((network, "passed"), (other, "failed")):
        assert audit(save(module, (torch.randn(1, 4),), tmp_path / "x.onnx"), source, tmp_path)[0].status == status


@pytest.mark.parametrize("data", [b"", b"not a model", b"PK\x03\x04 cut short"])
def test_a_file_that_is_no_model_exits_2(data, bundle_of, check, tmp_path):
    (tmp_path / "x.onnx").write_bytes(data)
    status, _, error = check(tmp_path / "x.onnx", "--against", bundle_of("clipped"))
    assert (status, "x.onnx" in error) == (2, True)
