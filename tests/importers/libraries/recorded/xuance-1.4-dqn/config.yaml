activation: relu
activation_action: tanh
agent: DQN
obsnorm_range: 3
policy: Basic_Q_network
representation: Basic_MLP
use_obsnorm: true
