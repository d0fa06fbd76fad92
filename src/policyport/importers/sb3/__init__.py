"""Stable-Baselines3 and sb3-contrib: `files` reads saved models and `live` reads loaded ones."""
