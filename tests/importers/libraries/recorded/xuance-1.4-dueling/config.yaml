activation: tanh
activation_action: tanh
agent: Duel_DQN
normalize: LayerNorm
obsnorm_range: 5
policy: Duel_Q_network
representation: Basic_MLP
use_obsnorm: false
