"""A device in a run with no end: it watches its data for drift, and takes new models."""
