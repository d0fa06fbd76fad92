"""Pages, tables and pictures, drawn from saved results alone."""
