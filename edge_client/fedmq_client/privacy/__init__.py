"""A device's privacy budget, and the account of what it has spent."""
