"""RLlib checkpoints of torch policies and RL modules, and their weights alone."""
