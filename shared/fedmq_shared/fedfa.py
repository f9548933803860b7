"""The constants of FedFA on which a device's statistics and its model's layers must agree."""

EPSILON = 1e-6
BINS = 8
HISTOGRAM_FLOOR = 0.01  # mass given to every bin, so that an empty one has a finite logarithm
