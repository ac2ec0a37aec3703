"""Finds the first failure of a job, and who took the memory if that ran out."""
