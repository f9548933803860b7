"""From a file's bytes to rows of cells: separated text, workbooks, JSON and messages."""
