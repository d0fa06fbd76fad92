activation: relu
activation_action: tanh
agent: SPDQN
obsnorm_range: 5
policy: SPDQN_Policy
representation: Basic_MLP
use_obsnorm: false
