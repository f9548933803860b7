"""A whole federation on one machine: simulated, or as real processes."""
