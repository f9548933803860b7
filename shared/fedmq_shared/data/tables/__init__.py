"""Tables as people save them. docs/files.md states the rules."""
