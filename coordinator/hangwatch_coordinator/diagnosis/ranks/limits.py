"""The numbers that decide whether one rank can still move. Names that end in _S are seconds."""

from hangwatch_proto import pacing

STILL_S = 1.5
"""A rank counts as working until it has been seen unmoved for this long: over one reading."""
COUNTED_STILL_S, THREAD_STILL_S = pacing.COUNTED_STILL_S, pacing.THREAD_STILL_S
FRESH_S = pacing.STACK_FRESH_S
"""The agent times its readings by these three, so the shared package defines them."""
BURNING_S = 2.5
"""A thread that has used CPU for this long without sleeping is spinning: over two readings."""
AFTER_PROGRAM_XID_S = 120.0
"""A GPU that times out this soon after a program's bad address or instruction is not broken."""
XID_BEFORE_S = 120.0
"""A fatal Xid explains a pause that began up to this long after it, as queued work runs on."""
LEFT_BEHIND_S = 5.0
"""A main thread that stood still for this long while its rank made calls did not make them."""
STEP_LAG_S = 10.0
"""A counter that changed this long after the last sign of training does not count steps."""
TRAINING_S = 10.0
"""A rank still trains for this long after its last call, or its GPU's last work."""
STEP_SEEN_S = 40.0
"""A rank still trains for this long after a step, as it may be dumped only every 30 s."""
MAX_WAIT_DEPTH = 5
"""A wait is followed through at most this many threads and children, to bound the work."""
POOL_THREADS = 16
"""More dependencies than this are a pool, whose members are not followed to one another."""
JUST_BEFORE_S = 5.0
"""A child that was started this soon before a wait was probably started for it."""
ENOUGH_SAMPLES = 3
"""A place is odd for a rank only if it is not among at least this many of its healthy samples."""
COMPARED_GROUPS = 16
"""A stack is compared with those of this many of the largest groups, to bound the work."""
