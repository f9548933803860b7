"""The time of each row, and the series and gaps that follow from it."""
