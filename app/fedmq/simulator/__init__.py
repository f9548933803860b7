"""The live system's state machines on a virtual clock."""
