"""GPU readings: NVML in a child process, and what its numbers look like over time."""
