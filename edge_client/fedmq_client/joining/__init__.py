"""What a client does before it is in a run: agree on a schema, fetch graphs, or stand by."""
