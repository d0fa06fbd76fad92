"""The families' networks. `forward` gives upstream's values by name, for training; `act` takes one deployed step."""
