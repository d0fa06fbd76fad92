"""Writers for each model format, and for the bundle that holds them."""
