activation: relu
activation_action: tanh
agent: DRQN
obsnorm_range: 3
policy: DRQN_Policy
representation: Basic_MLP
use_obsnorm: true
