"""The `fedmq-edge` command."""
