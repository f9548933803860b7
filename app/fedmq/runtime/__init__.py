"""Builds the aggregator, or a PyTorch client, from settings, and runs it."""
