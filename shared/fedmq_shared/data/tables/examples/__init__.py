"""From tables to examples: rows or windows, in blocks that a split keeps whole."""
