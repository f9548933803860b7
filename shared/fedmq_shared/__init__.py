"""What both sides of a federation agree on. Internal: the public API is `fedmq`."""

__version__ = "0.1.0"
