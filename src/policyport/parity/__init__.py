"""The check: inputs that find faults, the reference's answers to them, and verdicts on any Runner."""
