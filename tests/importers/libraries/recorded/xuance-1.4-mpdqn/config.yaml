activation: relu
activation_action: tanh
agent: MPDQN
obsnorm_range: 5
policy: MPDQN_Policy
representation: Basic_MLP
use_obsnorm: false
