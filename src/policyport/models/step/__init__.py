"""The deployable control step that wraps any network: encoders, memory and action heads."""
