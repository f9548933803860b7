"""What both sides of a federation agree on. Internal: the public API is `fedmq`."""
