"""Builds a client from settings and runs it. Nothing here loads PyTorch until it is needed."""
