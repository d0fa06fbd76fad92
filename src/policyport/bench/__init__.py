"""Timing, statistics and saved results, written once against Runner."""
