"""The model that a device makes its own: trained, scored on its data, kept and put into use."""
