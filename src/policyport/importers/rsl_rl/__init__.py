"""rsl_rl 1.x to 6.x, as legged_gym, Isaac Lab and mjlab train with it."""
