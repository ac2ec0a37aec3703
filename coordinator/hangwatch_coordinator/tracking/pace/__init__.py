"""Follows a job's pace over time. `meter.PaceMeter` holds every figure that is shown of it."""
