"""What the two commands, `fedmq` and `fedmq-edge`, have in common."""
