"""What a run leaves behind: its summary, its models, and the files that describe them."""
