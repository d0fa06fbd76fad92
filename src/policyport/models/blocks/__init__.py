"""Script-compatible building blocks that families and importers share."""
