"""Checkpoints and live objects -> policies, one importer for each source library."""
