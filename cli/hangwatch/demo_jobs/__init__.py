"""Small jobs that really deadlock, for `hangwatch demo`."""
