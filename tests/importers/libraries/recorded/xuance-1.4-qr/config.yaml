activation: relu
activation_action: tanh
agent: QRDQN
obsnorm_range: 5
policy: QR_Q_network
quantile_num: 4
representation: Basic_MLP
use_obsnorm: false
