"""The numbers that decide verdicts on deaths and on memory, each with its unit and its reason."""

# Which rank failed first

SETTLE_S = 1.0
"""A death is reported after this long, so that other nodes can tell of an earlier failure."""
KNOCK_ON_S = 30.0
"""One failure may bring on another for this long."""
SIMULTANEOUS_S = 0.02
"""Exits that are closer together than this cannot be put in order."""
NOTICING_S = 0.25
"""A probe notices an uncaught exception up to this late, so closer ones cannot be put in order."""
HANGUP_S = 60.0
"""Ranks that end within this long of a SIGHUP to their launcher ended of it. torchrun gives them
30 s before it kills them."""
SLOW_DEATH_S = 5.0
"""An OOM kill is still the first failure if a peer failed up to this long before it was seen,
because a large process takes seconds to die."""
RECENT_STACK_S = 3.0
"""A stack that was taken within this long before an exit shows where the rank ended."""
JUST_LEFT_S = 2.0
"""Clean exits within this long before a failure are suspect even if half of the ranks left."""
SILENCE_S = 3.0
"""A node counts as lost after this long without a heartbeat. It takes twice as long while other
ranks live that could still show, by their calls, that only its agent has died."""
DISMISSAL_S = 2.0
"""Workers that end within this long of one another were ended together by Ray or their server."""

# Hangs that end in a collective's timeout

UNWINDING_S = 5.0
"""A rank whose collective has timed out may take this long to exit, and looks at work meanwhile."""
SHORTEST_TIMEOUT_S = 5.0
"""A rank that had waited for less than this did not time out: nobody sets a shorter timeout."""

# What a SIGBUS means

SHM_NEARLY_FULL_SHARE = 0.8
"""/dev/shm counts as full above this share of its size, since it fills between two readings."""
OTHERS_GPU_SHARE = 0.4
"""A full GPU is shared if torch cannot account for this share of it. NCCL takes far less."""
SMALL_SHM_BYTES = 1 << 30
"""A /dev/shm of up to this size can be filled by the batches of one step."""

# Even growth of memory

WARN_WITHIN_S = 1800.0
"""Growth is reported if it will reach the limit within this long."""
SHORTEST_GROWTH_S = 15.0
"""An even rise must last this long to be a trend."""
LEAST_SEEN_SHARE = 0.75
"""Growth must have lasted this share of the time that it has left: warm-up levels off, and a leak
does not."""
ALWAYS_ENOUGH_S = 600.0
"""Growth that has lasted this long is no warm-up, however much time it has left."""
TREND_PARTS = 4
"""A stretch is cut into this many parts of equal length, and must rise from each to the next."""
LEAST_PART_RISE = 0.6
"""Each of these rises must be at least this share of their mean, which rules out a single jump."""
STRETCH_RATIO = 1.15
"""Each stretch that is tried is shorter than the last by this factor."""
RECENT_SHARE, LEAST_RECENT_S = 0.1, 4.0
"""The recent end of a stretch is this share of its length, and at least this long."""
LEAST_RECENT_RATE = 0.3
"""Memory must still rise there at this share of the trend's rate, or it has levelled off."""
FIT_TOLERANCE = 0.25
"""A fitted rate is more exact, and is used if it is within this share of that of the troughs."""
PEAK_SLACK_S = 2.0
"""Memory that is below an earlier peak by more than this much growth may only be oscillating."""

# Who took the memory

LEAST_OWN_SHARE = 0.3
"""A rise is the ranks' own if they account for at least this share of it."""
LEAST_GROWER_SHARE = 0.5
"""A rank is among those that grew if it gained at least this share of the largest gain."""
STANDS_OUT_RATIO = 1.2
"""The largest rank is blamed in place of the victim if it holds this many times the next."""
OUTSIDER_SHARE = 0.5
"""Another process is blamed if it holds more than any rank, and this share of what all hold."""
NOTABLE_LEAK_SHARE = 0.02
"""An even rise explains a kill only if it is at least this share of the memory in use."""
NOTABLE_GAIN_SHARE = 0.05
"""A sudden or repeated rise must be at least this share of it, since usage jitters."""
NOTABLE_ROOM_SHARE = 0.1
"""With more than this share of it still free, only a sudden allocation explains a kill."""
QUICK_LEAK_S = 7.0
"""Before a kill, an even rise of only this long is a leak if steps went by meanwhile."""
LONG_RISE_S = 60.0
"""Without a sign of training, an even rise must last this long to explain a kill."""
AT_PEAK_SHARE = 0.02
"""Memory within this share of its last reading has stopped rising, as when the node thrashes."""
PEAK_READINGS = 3
"""The peak is among this many last readings: the victim's memory may have been freed in them."""
SPIKE_S = 30.0
"""A sudden rise is looked for this far back."""
NEAR_LOW_SHARE = 0.1
"""It began when memory was last within this share of the rise from its lowest point."""
LAST_TAKEN_SHARE = 0.1
"""It is blamed on the ranks that took this last share of the memory in use."""
STRETCH_STARTS = tuple(eighths / 8 for eighths in range(2, 8))
"""Repeated rises are looked for in stretches that begin at these shares of the training. Its first
quarter is left out as warm-up."""
LEAST_STRETCH_RISE = 0.08
"""Such a stretch is level if it has less than this share of the whole rise."""
IMMINENT_S = 10.0
"""A container that falls silent within this long of reaching its limit is taken to be killed."""
RATE_READINGS = 5
"""That time follows from its fastest rise since any of this many earlier readings."""

# Attempts of one launch
SETTLING_ATTEMPTS = 3
"""This many failures in a row, at one line or on one node, are taken to be no coincidence."""
KEPT_FAILURES = 16
"""A failure is compared with those of this many earlier attempts."""
SAME_STEP = 2
"""Failures that are no more steps apart are at the same point of the training."""
EARLY_FAILURE_S = 600.0
"""An attempt that fails sooner has hardly saved a checkpoint from which the next could get on."""
OBEYING_S = 120.0
"""A job that obeys a request to stop takes its last step within this time. It may save longer."""
