"""Tables as people save them. docs/data.md states the rules."""
