"""The numbers that decide how fast a job is said to be, and whether a rank is slow.

A name that ends in `_S` is in seconds. A share is from 0 to 1.
"""

# Whether a difference between ranks is more than chance.
SUSPECT_MARGIN = 0.0
"""Standard errors, beyond what the unluckiest of equal ranks reaches, to have a rank sampled.
It is low because fresh samples then decide, and those of a probe cost little."""
LAGGARD_MARGIN = 1.2
"""The same, to name a rank as the one that a job waits for, or to have py-spy sample it."""
PROFILE_MARGIN = 1.0
"""The same, to list a place in a profile as one where ranks differ."""
INCIDENT_ERRORS = 4.0
"""Standard errors by which fresh samples must show a gap to open an incident."""
MANY_WAITS = 9
"""From this many waits on, their number no longer depends on luck, and only their lengths do."""

# Which ranks are behind.
SMALLEST_GAP = 0.04
"""A rank whose waiting share is closer than this to the median's is not behind."""
SUSPECT_FROM = 0.8
"""The share of --slow-above from which a rank is sampled."""
ALIKE_GAP = 2 / 3
"""Ranks whose gap is over this share of the widest are behind alike."""
MOST_SLOW_NODES, MOST_SLOW_SHARE = 2, 1 / 8
"""Laggards on more nodes, or more of the ranks than this, are a part of the job with more to do."""
SHORT_OF_DATA, AS_SHORT_OF_DATA = 0.1, 1 / 3
"""A peer's loader is too slow as well, if the peer waits for it for the first share of its time,
and for the second of what a suspect waits."""
BUSY_GPU, MOSTLY_THROTTLED = 0.7, 0.8
"""A low clock costs time if the GPU is this busy, and throttled in this share of its readings."""

# When an incident opens and closes.
COMPARISONS = 2
"""How many comparisons in a row open an incident. One alone may have met a checkpoint."""
COMPARISON_LENGTHS_S = (3, 4, 4, 8, 16, 40, 80, 160)
"""The lengths of comparisons in a row. Long steps need long ones, and the last ends the attempt."""
COMPARED_STEPS, FULL_COMPARISON_S = 6, 10
"""A comparison is lengthened to cover so many steps, up to these seconds. While an incident is open
it has at least these seconds, since a shorter one could close it by chance."""
AIMED_ERRORS, LONGEST_DECIDING_S = 4.3, 16
"""A comparison is also lengthened to reach so many standard errors, if these seconds are enough.
That is over INCIDENT_ERRORS, since a near miss would take a whole further comparison."""
LASTING_GAP = 2 / 3
"""A rank whose last gap is below this share of the one before may just have recovered."""
SAME_LOSS = 0.3
"""A gap explains a fall in the job's rate if the two differ by no more than this share."""
PIPELINE_WAITS = 0.25
"""A job is a pipeline if more than this share of its waiting is in sends and receives."""
EARLY_S, START_UP_PAUSE_S = 20.0, 3.0
"""A job's first so many seconds without such a pause show the balance that it has by design."""
CHANGED_LOSS = 0.15
"""A culprit is sampled again once the lost share differs from its report's by this much."""
STILL_BEHIND = 1 / 5
"""A culprit stays one while its gap is above this share of the reported loss."""
RELAPSE_S, EVEN_AFTER_RELAPSE_S = 600.0, 300.0
"""An incident that opens this soon after the last closes only once the job is even for so long."""

# The cause and the line.
TELLING_SHARE = 0.4
"""One line, or one state of the thread, is the cause if it accounts for this share of the loss."""
COLLECTOR_SHARE = 1 / 3
"""The same for the garbage collector, of whose time the probe sees only a part."""

# Evaluations and checkpoints.
PAUSE_S, PAUSE_STEPS = 1.0, 5
"""A wait is a pause, and no part of a step, if it is longer than both."""
ASSUMED_STEPS_PER_S = 2.0
"""The rate that is assumed for a job whose steps are not counted."""
BETWEEN_STEPS_S = 5.0
"""A step counter that stands for this long, and for a pause's steps, shows other work."""
EVALUATING_WORK, EVALUATING_WAITS = 1 / 4, 1 / 2
"""The shares of the peers' work and of their waits that must be in an evaluation. It takes both,
since a teacher model works without gradients too, and an optimizer may exchange without them."""

# Steps, and the whole run.
FOUND_WITHIN_S = 15.0
"""A job that became known this soon after its start counts as watched from the start."""
READING_LAG_S = 1.0
"""By how much a step and a call that are reported together may differ in age."""
RATE_WINDOW_S, RATE_READINGS = 30.0, 3
"""The rate is measured over this long, and over at least so many readings."""
SHORTEST_RATE_SPAN_S = 5.0
"""The probe dates a step to about 0.2 s, so a shorter span could be wrong by over 5%."""
STEP_SKEW = 2
"""A reading that is lower by up to so many steps is another rank's, and no new epoch."""

# Changes in a job's rate of calls.
SAME_RATE = 0.15
"""Rates that differ by no more than this share are one level."""
ODD_RATE = 0.3
"""A rate that differs from its level's median by more than this share has met a pause."""
LEVEL_RATES = 2
"""A level has at least so many measured rates."""
SUDDEN_WITHIN_RATES = 6
"""A fall is sudden if it shows between so many rates on each of its sides."""
RATE_CALLS, SHORTEST_RATE_S = 8, 0.8
"""One rate is measured over at least so many calls and seconds."""

# A job that slows as a whole.
WINDOW_STEPS = 6
"""A window of training lasts for so many steps and heartbeats, so that long ones even out."""
WINDOW_TRAINING, WINDOW_EVALUATING = 1 / 2, 1 / 4
"""Ten seconds count towards a window if more than the first share of them was seen in steps, and
less than the second in an evaluation, whose calls are not those of steps."""
USUAL_WINDOWS, SLOW_WINDOWS, RECOVERED_WINDOWS = 3, 4, 2
"""So many windows in a row make a pace to compare with, open an incident, and close it."""
JOB_SLOW_FROM = 0.3
"""The share of its earlier rate that a job must have lost. At half of that it has recovered."""
SAME_WORK = 1.2
"""A step that computes for longer than this multiple has more to do, as with a larger batch."""
SAME_GPU_MEMORY = 1.01
"""So has a job that holds more than this multiple of its GPU memory. torch keeps what it frees, so
steps of one size hold just the same."""
FULL_GPU = 0.9
"""If all GPUs are this busy, a host that seems to wait for a file or a peer may wait for them."""

# The split of the wall time.
UNSEEN_START_UP_S = 10.0
"""A job may go unsampled for this long during its start-up. After more, it may have trained."""
SHORTEST_PAUSE_S, SHORTEST_PAUSE_STEPS = 0.4, 2
"""Code that a job stays in for longer than both is a pause, and no part of its steps."""
LATE_MARGIN = 0.7
"""Standard errors, as in SUSPECT_MARGIN, by which a rank must wait less to count as late."""

# Profiles.
PROFILE_GAP = 0.05
"""The share of its time by which a rank must differ at a place for that to be listed."""
PROFILE_SAMPLES = 8
"""A rank with fewer samples is not compared."""
LONE_FACTOR = 5
"""A rank that is at a place this many times more than its peers is not taking turns with them."""
UNEVEN_RATIO, UNEVEN_ERRORS, UNEVEN_DEGREES = 2.0, 3.0, 3
"""Ranks take turns at a place if their shares vary between rounds this many times more than
sampling explains, by so many standard errors, and with at least these degrees of freedom."""
NOTABLE_LOSS, SEEN_OF_THE_LOSS = 0.1, 0.8
"""A job that loses this share to no single rank takes turns, if the profile shows so much of it."""
