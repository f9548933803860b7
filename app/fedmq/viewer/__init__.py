"""Ways to see a run: the dashboard, its metrics, and the report. They only read its folder."""
