activation: leaky_relu
activation_action: tanh
agent: TD3
obsnorm_range: 5
policy: TD3_Policy
representation: Basic_Identical
use_obsnorm: false
