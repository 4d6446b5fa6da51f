"""`Plan` and the entry points."""
