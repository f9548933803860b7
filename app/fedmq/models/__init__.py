"""The model that the settings name."""
