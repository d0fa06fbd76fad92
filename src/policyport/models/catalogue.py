"""Every model family, one row each. torch loads only when a network is built."""

import difflib
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any, get_args

from pydantic import ValidationError

from policyport.contract.errors import InputError
from policyport.contract.spaces import Box, Discrete, Space, Tuple
from policyport.models.options import rllib, rlpyt, small, vel, xuance
from policyport.models.options.base import ActionKind, Options

if TYPE_CHECKING:
    from policyport.models.families.base import FamilyNetwork

SPACE_NAMES = dict(
    zip(get_args(ActionKind), ("Discrete", "MultiDiscrete", "MultiBinary", "Box", "hybrid"), strict=True)
)


@dataclass(frozen=True)
class Family:
    name: str
    # "module.Class" under policyport.models.families. The class takes the options.
    network: str
    options: type[Options]
    # The action spaces that its mathematics allows; none if it does not act.
    actions: tuple[ActionKind, ...]
    # The observation and action spaces for when none are given, as in the suite.
    example: tuple[Space, Space | None]
    upstream: str
    summary: str

    def parse(self, config: dict[str, Any]) -> Options:
        try:
            options = self.options.model_validate(config)
        except ValidationError as error:
            raise InputError(f"{self.name}: {_problem(error)}. See `policyport families {self.name}`.") from error
        space = getattr(options, "action_space", None)
        if space is not None and space.type not in self.actions:
            raise self.wrong_actions(SPACE_NAMES[space.type])
        return options

    def wrong_actions(self, found: str) -> InputError:
        allowed = ", ".join(SPACE_NAMES[kind] for kind in self.actions)
        return InputError(
            f"{self.name} cannot take {found} actions. It allows: {allowed}. "
            "`policyport families` shows what each family allows."
        )

    def build(self, options: Options) -> "FamilyNetwork":
        module, kind = self.network.split(".")
        network: FamilyNetwork = getattr(import_module(f"policyport.models.families.{module}"), kind)(options)
        network.recipe = (self.name, options.model_dump(mode="json"))
        return network


def _problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    place = ".".join(str(part) for part in problem["loc"] if isinstance(part, str))
    if problem["type"] == "value_error":
        return (f"in {place}, " if place else "") + str(problem["ctx"]["error"])
    if problem["type"] == "missing":
        return f"the option {place} is required"
    return f"{place} cannot be {problem['input']!r}. {problem['msg']}"


_BOX: tuple[ActionKind, ...] = ("box",)
_ONE: tuple[ActionKind, ...] = ("discrete",)
_COUNTABLE: tuple[ActionKind, ...] = ("discrete", "multi_discrete", "multi_binary")
_ANY = _BOX + _COUNTABLE
_HYBRID: tuple[ActionKind, ...] = ("hybrid",)

# The sizes of HalfCheetah, LunarLander and Atari.
_MOTORS = Box(shape=(17,)), Box(shape=(6,), low=-1, high=1)
_BUTTONS = Box(shape=(8,)), Discrete(n=4)
_PIXELS = Box(shape=(4, 84, 84), dtype="uint8", low=0, high=255), Discrete(n=6)
_SKILLS = Box(shape=(9,)), Tuple(spaces=(Discrete(n=3), *(Box(shape=(n,), low=-1, high=1) for n in (2, 1, 3))))
_SCORED = Box(shape=(17,)), None

# fmt: off
_ROWS = (
    Family("actor_critic_shared", "vel.Shared", vel.Shared, _ANY, _MOTORS,
           "vel StochasticPolicyModel", "Actor-critic with one backbone"),
    Family("actor_critic_separate", "vel.Separate", vel.Separate, _ANY, _BUTTONS,
           "vel StochasticPolicyModelSeparate", "Actor-critic with a backbone each"),
    Family("actor_critic_recurrent", "vel.Recurrent", vel.Recurrent, _ANY, _BUTTONS,
           "vel StochasticPolicyRnnModel", "Actor-critic on an LSTM, GRU or RNN cell"),
    Family("gaussian_mlp", "rlpyt.GaussianMlp", rlpyt.GaussianMlp, _BOX, _MOTORS,
           "rlpyt MujocoFfModel", "Gaussian policy and value MLPs"),
    Family("gaussian_selective", "rlpyt.GaussianSelective", rlpyt.GaussianSelective, _BOX, _MOTORS,
           "rlpyt fork ModelPgNNContinuousSelective", "Gaussian policy on chosen inputs, with a least std"),
    Family("gaussian_lstm", "rlpyt_recurrent.GaussianLstm", rlpyt.GaussianLstm, _BOX, _MOTORS,
           "rlpyt MujocoLstmModel", "Gaussian LSTM that reads its last action and reward"),
    Family("categorical_lstm", "rlpyt_recurrent.CategoricalLstm", rlpyt.CategoricalLstm, _COUNTABLE, _BUTTONS,
           "rlpyt fork CWTO_LstmModel", "Categorical LSTM that reads its last action and reward"),
    Family("constrained_gaussian", "rlpyt_recurrent.ConstrainedGaussian", rlpyt.ConstrainedGaussian, _BOX, _MOTORS,
           "rlpyt CppoModel", "Gaussian policy with a cost value, and optionally an LSTM"),
    Family("categorical_conv", "rlpyt.CategoricalConv", rlpyt.CategoricalConv, _COUNTABLE, _PIXELS,
           "rlpyt AtariPgModel", "Convolutional actor-critic for images"),
    Family("option_critic", "option_critic.OptionCritic", rlpyt.OptionCritic, _BOX, _MOTORS,
           "rlpyt fork MujocoOCFfModel", "Gaussian options with learned termination"),
    Family("option_critic_towers", "option_critic.Towers", rlpyt.OptionCriticTowers, _BOX, _MOTORS,
           "rlpyt fork RefactoredMujocoOcFfModel", "Option-critic with normalised interest and diversity"),
    Family("rnd_bonus", "rnd.RndBonus", rlpyt.RndBonus, (), _SCORED,
           "intrinsic-rl RndBonusModule", "Exploration bonus by random network distillation"),
    Family("reinforce_mlp", "small.ReinforceMlp", small.ReinforceMlp, _ANY, _BUTTONS,
           "policy_gradient PolicyGradient", "Policy MLP for REINFORCE"),
    Family("actor_critic_mlp", "small.ActorCriticMlp", small.ActorCriticMlp, _ANY, _MOTORS,
           "policy_gradient ActorCritic", "Policy and value MLPs"),
    Family("mlp_scorer", "small.MlpScorer", small.MlpScorer, (), _SCORED,
           "Discriminator", "MLP that scores its joined inputs"),
    Family("dqn", "q_networks.Dqn", xuance.Dqn, _ONE, _BUTTONS,
           "XuanCe BasicQnetwork", "Q-network with a target copy"),
    Family("dueling_dqn", "q_networks.DuelingDqn", xuance.DuelingDqn, _ONE, _BUTTONS,
           "XuanCe DuelQnetwork", "Q as a value plus centred advantages"),
    Family("noisy_dqn", "q_networks.NoisyDqn", xuance.NoisyDqn, _ONE, _BUTTONS,
           "XuanCe NoisyQnetwork", "Q-network that explores by weight noise"),
    Family("c51", "q_networks.C51", xuance.C51, _ONE, _BUTTONS,
           "XuanCe C51Qnetwork", "Return distribution over fixed atoms"),
    Family("qr_dqn", "q_networks.QrDqn", xuance.QrDqn, _ONE, _BUTTONS,
           "XuanCe QRDQN_Network", "Return distribution as quantiles"),
    Family("ddpg", "ddpg.Ddpg", xuance.Ddpg, _BOX, _MOTORS,
           "XuanCe DDPGPolicy", "Deterministic actor and a critic"),
    Family("td3", "ddpg.Td3", xuance.Ddpg, _BOX, _MOTORS,
           "XuanCe TD3Policy", "Deterministic actor and twin critics"),
    Family("pdqn", "hybrid.Pdqn", xuance.Hybrid, _HYBRID, _SKILLS,
           "XuanCe PDQNPolicy", "Hybrid actions: one Q-network sees all parameters"),
    Family("mpdqn", "hybrid.Mpdqn", xuance.Hybrid, _HYBRID, _SKILLS,
           "XuanCe MPDQNPolicy", "Hybrid actions: one pass for each choice"),
    Family("spdqn", "hybrid.Spdqn", xuance.Hybrid, _HYBRID, _SKILLS,
           "XuanCe SPDQNPolicy", "Hybrid actions: one Q-network for each choice"),
    Family("drqn", "drqn.Drqn", xuance.Drqn, _ONE, _BUTTONS,
           "XuanCe DRQNPolicy", "Recurrent Q-network"),
    Family("lstm_wrapper", "rllib.LstmWrapper", rllib.LstmWrapper, _ANY, _BUTTONS,
           "RLlib LSTMWrapper", "MLP and LSTM, optionally on the last action and reward"),
    Family("fc_lstm", "rllib.FcLstm", rllib.FcLstm, _ANY, _BUTTONS,
           "RLlib TorchRNNModel", "One layer and an LSTM"),
    Family("frame_stack", "frame_stack.FrameStack", rllib.FrameStack, _ANY, _BUTTONS,
           "RLlib TorchFrameStackingCartPoleModel, early form", "MLP on the last observations"),
    Family("frame_stack_full", "frame_stack.FrameStackFull", rllib.FrameStackFull, _ONE, _BUTTONS,
           "RLlib TorchFrameStackingCartPoleModel", "MLP on the last observations, actions and rewards"),
    Family("recurrent_sac", "sac.RecurrentSac", rllib.RecurrentSac, _BOX + _ONE, _MOTORS,
           "RLlib RNNSACTorchModel", "Soft actor-critic with LSTM policy and Q-networks"),
)
# fmt: on
FAMILIES = {family.name: family for family in _ROWS}


def find_family(name: str) -> Family:
    family = FAMILIES.get(name.strip().lower().replace("-", "_"))
    if family is None:
        hint = "".join(f" Did you mean {near}?" for near in difflib.get_close_matches(name, FAMILIES, 1))
        raise InputError(f"There is no family {name!r}.{hint} The families are: {', '.join(FAMILIES)}.")
    return family


def build_model(family: str, /, **config: Any) -> "FamilyNetwork":
    """A bare network from upstream's own arguments, sizes included. `build_policy` takes spaces instead."""
    row = find_family(family)
    return row.build(row.parse(config))
