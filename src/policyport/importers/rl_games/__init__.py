"""rl_games 1.x, as Isaac Gym and Isaac Lab train with it."""
