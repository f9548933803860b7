"""From rows of cells to named columns: the header, the rows of data, and their numbers."""
