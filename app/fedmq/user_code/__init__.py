"""The aggregator's plug-ins: a user's own rules and callbacks."""
