"""The counts that decide what Flight Recorder's lists of the ranks' collectives (records) show."""

HABIT = 3
"""One call must have followed another this many times for its absence to mean anything."""
CONTEXT_LENGTHS = (16, 4, 1)
"""This many calls must agree for an earlier stretch to predict the next call, the best first."""
STUDIED_HISTORIES = 48
"""At most this many distinct histories are searched for a departure. Alike ranks share one."""
STUDIED_BREAKS = 32
"""Of each history's breaks with its pattern, this many of the newest are looked at."""
COMPARED_CALLS = 512
"""Two records are searched this many calls back for a collective that they share."""
RUN_CALLS = 16
"""Where no collective marks the steps, at most this many calls count as leading up to a wait."""
JUST_SYNCED_CALLS = 16
"""A rank has just synced its logged values if it did so within this many of its last calls."""
COMPARED_NEW_GROUPS = 8
"""Of the distinct groups that are being created at once, this many are checked for conflicts."""
