"""Pure functions from evidence, thresholds and a time to findings. See `diagnose`."""
