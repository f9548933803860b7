"""What a site adds to an aggregator, to keep it in step with the run above."""
