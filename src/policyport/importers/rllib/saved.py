"""Finds the policy in an RLlib checkpoint, and reads what its environment runner did around it."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from policyport.contract import spaces
from policyport.contract.errors import InputError
from policyport.importers.folders import entries
from policyport.importers.readers.inert import Global, name_of
from policyport.importers.readers.limits import brief, listing
from policyport.importers.readers.pickles import read_pickle
from policyport.importers.rllib.values import Filter, fields, read_filter, space_of

POLICY, MODULE, ALGORITHM, _CLASS = (
    "policy_state.pkl",
    "module_state.pkl",
    "algorithm_state.pkl",
    "class_and_ctor_args.pkl",
)
ADVICE = "Restore it with RLlib and pass its network to import_policy as a live module, or export it to ONNX."
_MODULES = Path("learner_group", "learner", "rl_module")
# A module saves only the settings that its user gave. Its catalog fills in the rest from DefaultModelConfig.
_MODULE_DEFAULTS = {"fcnet_activation": "tanh", "head_fcnet_activation": "relu", "log_std_clip_param": 20.0}
_POLICY_CLASSES = re.compile(
    r"(A?PPO|A[23]C|IMPALA|PG|MARWIL|BC|DQN|SimpleQ|(RNN)?SAC|CQL|DDPG|TD3)(Torch)?Policy", re.I
)
_MODULE_CLASSES = re.compile(r"(Default)?(A?PPO|IMPALA|MARWIL|BC|DQN)TorchRLModule")
# Connectors that only batch, convert or record, and those that a setting read elsewhere stands for.
_PLAIN_CONNECTORS = re.compile(
    r"(ObsPreprocessor|StateBuffer|ViewRequirementAgent|ClipRewardAgent|ConvertToNumpy|\w+Actions)Connector"
    r"|Add(Observations|States)FromEpisodesToBatch|AddTimeDimToBatchAndZeroPad|BatchIndividualItems|NumpyToTensor"
    r"|GetActions|TensorToNumpy|UnBatchToIndividualItems|RemoveSingleTsTimeRankFromBatch|ListifyDataForVectorEnv"
    r"|AgentToModuleMapping|ModuleToAgentUnmapping|NormalizeAndClipActions"
)


@dataclass
class Saved:
    weights: Any
    files: list[Path]
    # In a policy's layout: `model`, `normalize_actions` and so on. None for weights alone.
    config: Mapping[str, Any] | None = None
    kind: str | None = None
    observation_space: spaces.Space | None = None
    action_space: spaces.Space | None = None
    filter: Filter | None = None
    # The observations may have been filtered, with statistics that are not here.
    lacks_filter: bool = False


def state_files(folder: Path) -> dict[str, Path]:
    """By policy id, for the folder of an algorithm, a set of RL modules, or one policy or module."""
    own = [folder / name for name in (POLICY, MODULE) if (folder / name).is_file()]
    # A set of modules has a state file of its own, which is empty.
    parents = [(folder / "policies", POLICY), (folder / _MODULES, MODULE), *((folder, file.name) for file in own)]
    members = [path / name for parent, name in parents if parent.is_dir() for path in entries(parent)]
    return {file.parent.name: file for file in [file for file in members if file.is_file()] or own}


def read_policy(path: Path, state: Mapping[str, Any]) -> Saved:
    spec = state["policy_spec"]
    kind, config = spec["policy_class"], spec["config"]
    name = _known(kind if isinstance(kind, str) else name_of(kind), _POLICY_CLASSES, path)
    saved = Saved(state["weights"], [path], config, name)
    saved.observation_space = space_of(spec["observation_space"], f"The observation space in {path}")
    saved.action_space = space_of(spec["action_space"], f"The action space in {path}")
    pipelines = state.get("connector_configs") or {}
    connectors = dict(connector for _, pipeline in pipelines.values() for connector in pipeline)
    filters = [key for key in connectors if key.endswith("MeanStdObservationFilterAgentConnector")]
    _require_plain(connectors.keys() - filters, path)
    wanted, algorithm = config.get("observation_filter", "NoFilter"), path.absolute().parent.parent.parent / ALGORITHM
    if wanted not in ("NoFilter", "MeanStdFilter", "ConcurrentMeanStdFilter"):
        raise InputError(f"{path} filters observations with {brief(wanted)}, which is not RLlib's own. {ADVICE}")
    if filters:
        saved.filter = read_filter(connectors[filters[0]])
    elif wanted != "NoFilter" and algorithm.is_file():
        saved.filter = read_filter(read_pickle(algorithm)["worker"]["filters"][path.absolute().parent.name])
        saved.files.append(algorithm)
    saved.lacks_filter = wanted != "NoFilter" and saved.filter is None
    return saved


def read_module(path: Path) -> Saved:
    made = read_pickle(path.parent / _CLASS)
    arguments = made["ctor_args_and_kwargs"][1]
    name = _known(name_of(made["class"]), _MODULE_CLASSES, path)
    catalog = arguments.get("catalog_class")
    if catalog is not None and not (isinstance(catalog, Global) and catalog.module.startswith("ray.")):
        raise InputError(f"{path} was built by the catalog {name_of(catalog)}, which is not RLlib's own. {ADVICE}")
    model = fields(arguments["model_config"])
    config = {
        "model": model,
        "DefaultModelConfig": {name: value for name, value in _MODULE_DEFAULTS.items() if name not in model},
        "log_std_clip_param": (_MODULE_DEFAULTS | dict(model))["log_std_clip_param"],
    }
    saved = Saved(read_pickle(path), [path, path.parent / _CLASS], config, name, lacks_filter=True)
    observations, actions = arguments["observation_space"], arguments["action_space"]
    roots = [folder for root in path.absolute().parents[4:5] for folder in (root / "env_runner", root)]
    root = next((root for root in roots if (root / "env_to_module_connector" / _CLASS).is_file()), None)
    if root is not None:
        given, connectors = _pipeline(root / "env_to_module_connector")
        if connectors.pop("MeanStdFilter", None) is not None:
            saved.files.append(root / "env_to_module_connector/MeanStdFilter/state.pkl")
            (by_agent,) = read_pickle(saved.files[-1]).values()
            saved.filter, observations = read_filter(by_agent), given[0]
        connectors |= _pipeline(root / "module_to_env_connector")[1]
        _require_plain(connectors, path)
        config["normalize_actions"] = connectors.get("NormalizeAndClipActions", {}).get("normalize_actions", False)
        saved.lacks_filter = False
    saved.observation_space = space_of(observations, f"The observation space of {path}")
    saved.action_space = space_of(actions, f"The action space of {path}")
    return saved


def _pipeline(folder: Path) -> tuple[Any, dict[str, Any]]:
    """The spaces that it was given, and each connector's arguments by its class."""
    given, named = read_pickle(folder / _CLASS)["ctor_args_and_kwargs"]
    return given, {name_of(kind): arguments for kind, _, arguments in named["connectors"]}


def _known(name: str, known: re.Pattern[str], path: Path) -> str:
    if not known.fullmatch(name):
        raise InputError(f"{path} holds a {name[:80]}, which is not one of the torch models supported. {ADVICE}")
    return name


def _require_plain(connectors: Collection[str], path: Path) -> None:
    if others := [name for name in connectors if not _PLAIN_CONNECTORS.fullmatch(name)]:
        raise InputError(f"{path} acts through the connectors {listing(others)}, which are not supported. {ADVICE}")
