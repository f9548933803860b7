"""What a table's columns are to a run: its label and features, with each reading once."""
