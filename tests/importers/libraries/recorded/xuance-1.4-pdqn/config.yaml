activation: relu
activation_action: tanh
agent: PDQN
obsnorm_range: 5
policy: PDQN_Policy
representation: Basic_MLP
use_obsnorm: false
