"""Loads the code of a user's models and plug-ins, and names it when it fails."""
