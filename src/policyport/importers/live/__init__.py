"""Models that are alive in the caller's process. Their own code runs, on a copy."""
