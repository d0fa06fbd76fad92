"""Imports `final_train_model.pth` into the family of its policy. It acts as the agent does in test mode."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import PositiveFloat, PositiveInt
from torch import nn

from policyport.contract import spaces
from policyport.contract.errors import InputError
from policyport.contract.record import Record
from policyport.importers.checkpoint import Checkpoint, file_hashes
from policyport.importers.options import ImportOptions
from policyport.importers.readers.limits import listing, reading
from policyport.importers.settings import RunSettings, config_file, own_options
from policyport.importers.xuance import statistics
from policyport.importers.xuance.layouts import Layers
from policyport.models.blocks.layers import Normalizer
from policyport.models.build import build_policy
from policyport.models.step.encoder import Encoder
from policyport.models.step.policy import Policy
from policyport.models.weights import load_weights

_REPRESENTATIONS = ("Basic_Identical", "Basic_MLP", "Basic_CNN")
# The configuration's `policy`, where the weights fit two families.
_POLICIES = {"PDQN_Policy": "pdqn", "MPDQN_Policy": "mpdqn", "Noisy_Q_network": "noisy_dqn"}
_POLICIES |= {"C51_Q_network": "c51", "QR_Q_network": "qr_dqn"}
_HYBRID = ("pdqn", "mpdqn", "spdqn")
# The setting that lists the hidden sizes of the stack that acts.
_HEAD_SIZES = dict.fromkeys(("dqn", "noisy_dqn", "c51", "qr_dqn"), "q_hidden_size")
_HEAD_SIZES |= dict.fromkeys(("ddpg", "td3"), "actor_hidden_size") | dict.fromkeys(_HYBRID, "conactor_hidden_size")


class XuanceOptions(Record):
    """Each stands in for the configuration's setting of the same name."""

    activation_action: str | None = None
    obsnorm_range: PositiveFloat | None = None
    quantile_num: PositiveInt | None = None
    strides: tuple[PositiveInt, ...] | None = None
    v_min: float | None = None
    v_max: float | None = None


def recognises(checkpoint: Checkpoint) -> bool:
    contents = checkpoint.contents
    return isinstance(contents, Mapping) and (
        {"policy", "rng_state"} <= contents.keys() or bool(_layers(contents).families())
    )


def _layers(contents: Mapping[Any, Any]) -> Layers:
    """Early versions saved the state_dict alone."""
    return Layers(contents["policy"] if isinstance(contents.get("policy"), Mapping) else contents)


def load(checkpoint: Checkpoint, options: ImportOptions) -> Policy:
    layers = _layers(checkpoint.contents)
    config = config_file(options.config, [checkpoint.path.parent], ["config"])
    reader = _Reader(layers, RunSettings.read(config), options, str(checkpoint.path))
    with reading(str(checkpoint.path), "a XuanCe policy"):
        observations, actions, settings = reader.read()
    layout = "hwc" if settings["representation.type"] == "cnn" else None
    policy = build_policy(reader.family, observations, actions, image_layout=layout, **settings)  # type: ignore[arg-type]
    load_weights(policy, layers.saved)
    files, encoder, inside = [checkpoint.path, *filter(None, [config])], policy.step.encoder, policy.source.inside
    if (file := reader.statistics_file(checkpoint.path.parent)) is not None:
        encoder = Encoder(["obs"], [nn.Sequential(reader.normalizer(file, observations), *encoder.layers)])
        files, inside = [*files, file], ("normalises observations", *inside)
    found = {"name": checkpoint.name, "library": "xuance", "version": None, "inside": inside}
    source = policy.source.model_copy(
        update=found | {"files": file_hashes(*files), "settings": tuple(reader.run.notes)}
    )
    return Policy(policy.network, encoder, observations, actions, source).eval()


class _Reader:
    def __init__(self, layers: Layers, run: RunSettings, options: ImportOptions, label: str) -> None:
        self.layers, self.run, self.options, self.label = layers, run, options, label
        self.own = own_options(XuanceOptions, options)
        run.require_known("representation", None, "representation", _REPRESENTATIONS, "another --config")
        self.activation = run.activation(options.activation, "activation", usual_file="config.yaml beside it")
        self.family = self._family()

    def _family(self) -> str:
        allowed = self.layers.families()
        if not allowed:
            raise InputError(
                f"{self.label} holds a XuanCe policy with {listing(self.layers.saved, 4)}, which is none of its DQN, "
                "DDPG, TD3 or PDQN networks. Load it with XuanCe and pass the live module to import_policy."
            )
        named = self.options.algorithm or _POLICIES.get(self.run.get("policy", str))
        named = named or ("qr_dqn" if self.own.quantile_num else None)
        # Without its noise, as when deployed, a noisy DQN is a DQN.
        if named not in allowed and (named is not None or (len(allowed) > 1 and "dqn" not in allowed)):
            raise InputError(f"The weights of {self.label} fit {' or '.join(allowed)}. Say which with --algorithm.")
        return self.run.note("family", named or allowed[0], "the weights" if named is None else "as named")

    def read(self) -> tuple[spaces.Space, spaces.Space, dict[str, Any]]:
        """The spaces, and the family's options."""
        given_observations, given_actions = self.options.given_spaces()
        head, outputs, settings = self._head(given_actions)
        if self.family != "drqn":
            settings |= {"activation": self.activation, "normalize": self.layers.norm(head)}
        name = "actor_representation.model" if self.family in ("ddpg", "td3") else "representation.model"
        shapes = [] if self.family in _HYBRID else [x for x in self.layers.shapes(name) if len(x) in (2, 4)]
        representation: dict[str, Any] = {"type": "identical"}
        if shapes:
            representation = {"activation": self.activation, "normalize": self.layers.norm(name)}
            representation |= (
                self._cnn(shapes) if len(shapes[0]) == 4 else {"type": "mlp", "hidden_sizes": [x[0] for x in shapes]}
            )
        if representation["type"] == "mlp":
            self.run.require_sizes("representation_hidden_size", representation["hidden_sizes"])
        if (key := _HEAD_SIZES.get(self.family)) is not None:
            self.run.require_sizes(key, self.layers.hidden(head))
        first = (shapes or self.layers.linears(head))[0]
        if self.family == "drqn" and not shapes:
            first = self.layers.saved["eval_Qhead.rnn_layer.weight_ih_l0"].shape
        actions = given_actions or (
            spaces.Box(shape=(outputs,)) if self.family in ("ddpg", "td3") else spaces.Discrete(n=outputs)
        )
        settings |= {f"representation.{key}": value for key, value in representation.items()}
        return given_observations or spaces.Box(shape=(first[1],)), actions, settings

    def _cnn(self, shapes: list[tuple[int, ...]]) -> dict[str, Any]:
        if self.options.given_spaces()[0] is None:
            raise InputError(f"{self.label} reads images, and does not record their size. Give --env or their space.")
        filters, kernels = [shape[0] for shape in shapes], [shape[-1] for shape in shapes]
        return {"type": "cnn", "filters": filters, "kernels": kernels, "strides": self._required("strides", list[int])}

    def _head(self, actions: spaces.Space | None) -> tuple[str, int, dict[str, Any]]:
        """The name of the stack that acts, its number of actions, and the options that size the heads."""
        layers, family = self.layers, self.family
        if family in _HYBRID:
            if actions is None:
                raise InputError(f"{self.label} does not record its hybrid action space. Give --env or that space.")
            critic = "qnetwork.0.model" if family == "spdqn" else "qnetwork.model"
            sizes = {
                "conactor_hidden_size": layers.hidden("conactor.model"),
                "qnetwork_hidden_size": layers.hidden(critic),
            }
            return "conactor.model", 0, sizes | {"activation_action": self._required("activation_action", str)}
        if family in ("ddpg", "td3"):
            critic = "critic_A.model" if family == "td3" else "critic.model"
            sizes = {"actor_hidden_size": layers.hidden("actor.model"), "critic_hidden_size": layers.hidden(critic)}
            # XuanCe hands the environment its actor's output as it is.
            final = {"activation_action": self._required("activation_action", str), "rescale_actions": False}
            return "actor.model", layers.linears("actor.model")[-1][0], sizes | final
        head = {"dueling_dqn": "eval_Qhead.a_model", "c51": "eval_Zhead.model", "qr_dqn": "eval_Zhead.model"}.get(
            family, "eval_Qhead.model"
        )
        outputs = layers.linears(head)[-1][0]
        if family == "drqn":
            return head, outputs, self._recurrent()
        settings: dict[str, Any] = {
            "hidden_size": [size * (1 + (family == "dueling_dqn")) for size in layers.hidden(head)]
        }
        atoms = 1
        if family == "c51" and "supports" in layers.saved:
            support = layers.saved["supports"].tolist()
            atoms = len(support)
            settings |= {"atom_num": atoms, "v_min": support[0], "v_max": support[-1]}
        elif family in ("c51", "qr_dqn"):
            name = "atom_num" if family == "c51" else "quantile_num"
            atoms = outputs // actions.n if isinstance(actions, spaces.Discrete) else self._required(name, PositiveInt)
            settings |= {name: atoms} | (
                {x: self._required(x, float) for x in ("v_min", "v_max")} if family == "c51" else {}
            )
        return head, outputs // atoms, settings

    def _recurrent(self) -> dict[str, Any]:
        rows, hidden = self.layers.saved["eval_Qhead.rnn_layer.weight_hh_l0"].shape
        count = sum(key.startswith("eval_Qhead.rnn_layer.weight_hh_l") for key in self.layers.saved)
        return {
            "rnn": "GRU" if rows == 3 * hidden else "LSTM",
            "recurrent_hidden_size": hidden,
            "recurrent_layer_N": count,
        }

    def _required(self, name: str, kind: Any) -> Any:
        value = self.run.choose(name, getattr(self.own, name, None), name, kind=kind)
        if value is None:
            option = f"--{name.replace('_', '-')}" if name in XuanceOptions.model_fields else "--env"
            raise InputError(
                f"{self.label} does not record its {name}. Give {option}, or the run's YAML with --config."
            )
        return value

    def statistics_file(self, folder: Path) -> Path | None:
        given = self.options.normalizer
        if given is False or self.family in _HYBRID:
            self.run.note("normalizer", "none", "option" if given is False else "the hybrid agents never normalise")
            return None
        if not isinstance(given, Path | None):
            raise InputError(f"normalizer is a {type(given).__name__}. Pass the path of {statistics.FILE}, or 'none'.")
        file = folder / statistics.FILE if given is None else given.expanduser()
        if given is None and not file.exists():
            self.run.require_no_normalizer(f"{folder}, which lacks {statistics.FILE},", "use_obsnorm")
            return None
        if given is None and self.run.get("use_obsnorm", bool) is False:
            raise InputError(
                f"{file} lies beside the checkpoint, but {self.run.label} says that training did not normalise. "
                "Name the file with --normalizer, or pass --normalizer none."
            )
        self.run.note("normalizer", file.name, "beside the checkpoint" if given is None else "option")
        return file

    def normalizer(self, file: Path, observations: spaces.Space) -> Normalizer:
        mean, std = statistics.read_statistics(file)
        if not isinstance(observations, spaces.Box) or observations.shape != mean.shape:
            raise InputError(
                f"{file} normalises observations of shape {list(mean.shape)}, but the policy reads "
                f"{spaces.describe_space(observations)}. Name the statistics of this run with --normalizer."
            )
        return Normalizer.from_statistics(mean, std, self._required("obsnorm_range", PositiveFloat))
