"""The probe that `hangwatch run` puts into each rank, and the agent's end of it."""
