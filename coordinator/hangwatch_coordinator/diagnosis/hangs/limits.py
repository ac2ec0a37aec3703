"""The numbers that decide whether a pause is a hang. Names that end in _S are seconds.

The thresholds that a user can set are in `model/thresholds.py`.
"""

PROVEN_SHARE = 0.2
"""A deadlock that the records prove is due after this share of the time to confirm one."""
NEW_ORDER_SHARE = 0.35
"""This share applies if calls cross, or differ in size, because a rank has left its usual order.

It is larger, since the end of a call may be noted a second late.
"""
AWAITING_RECORDS_S = 5.0
"""A verdict from stacks is held back for this long, for the records that may overturn it."""
RECORDS_AHEAD_S = 3.0
"""In a pause that may well be healthy, records are read only this long before it is due."""
USUAL_PAUSES = 2.0
"""Records are read early only in a pause of this multiple of the job's usual one."""
GATHERING_S = 10.0
"""After a coordinator starts, the agents of a job get this long to reach it."""
UNSEEN_ASLEEP_S = 4.0
"""With no present stack, a rank must have slept for this long to show that its job stands still."""
ARRIVAL_SHARE = 0.1
"""A counter that is seen to rise within this share of `--busy-after` may have done so before the
pause began, since counters are read late. It shows no progress in the pause.
"""
SMALL_JOB_RANKS = 32
"""A job of up to this many ranks gets no extra time to set up. Beyond that, the time
grows with the square root of its size.
"""
MOST_DIFFERENT_STEPS = 3
"""With more different values than this, a counter is not one that the ranks keep in step."""
MOST_SKIPPED_STEPS = 10
"""A rank that is further ahead than this, with no more calls, may have started at another step."""
COMPARED_SIDES = 8
"""At most this many sides of a deadlock, or ranks behind it, are compared, to bound the work."""
RECENT_CALLS = 4
"""A side counts as having just passed the conditions around this many of its last calls."""
RARE_CALL_ONE_IN = 8
"""A call that makes up less than one in this many of a history is not made at every step."""
UNANSWERED_S = 2.0
"""Data must be unacknowledged for this long to point to a node. By then TCP has retried."""
FLAP_SHARE = 0.7
"""A cut in the network that is mended within this share of `--stall-after` is not reported."""
RETRY_MARGIN_S = 1.5
"""After TCP's next try has got through, the ranks are seen to move within this time."""
GPU_TIMEOUT_S, CPU_TIMEOUT_S = 600.0, 1800.0
"""torch's default timeouts of a call on NCCL and on gloo, for a rank that does not tell its own."""
TIMEOUT_WARNING_SHARE = 0.9
"""A wait is near its timeout after this share of it: a minute before NCCL's default."""
STARTING_S = 120.0
"""A job that has not trained yet counts as starting for this long."""
