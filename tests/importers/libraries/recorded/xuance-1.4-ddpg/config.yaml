activation: relu
activation_action: tanh
agent: DDPG
obsnorm_range: 3
policy: DDPG_Policy
representation: Basic_MLP
use_obsnorm: true
