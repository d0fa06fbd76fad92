"""Stable-Baselines3 and sb3-contrib, rebuilt from weights and without the library. `files` is the importer."""
