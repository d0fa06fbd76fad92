activation: relu
activation_action: tanh
agent: NoisyDQN
obsnorm_range: 5
policy: Noisy_Q_network
representation: Basic_MLP
use_obsnorm: false
