"""The aggregator: rounds, averaging, valuation, pay and the run's folder. Internal."""
