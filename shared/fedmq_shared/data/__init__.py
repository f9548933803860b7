"""Reads data sets and users' files, and splits them for training, validation and testing."""
