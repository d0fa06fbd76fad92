"""One Runner per backend, and the Agent that drives any of them."""
