"""Says of each rank what it is doing, and whether it can still move."""
