"""Named data sets, and their split into clients' shares, validation data and test data."""
