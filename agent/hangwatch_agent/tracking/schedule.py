"""When is what read? One table answers it, with a row for each state of a rank.

`ranks/rank.py` tells which state a rank is in, and `budget.py` what is put off when CPU time is
short. A node has its rounds, and a job its readings, as often as the most demanding rank asks.
"""

import enum
import math
from typing import NamedTuple

from hangwatch_proto import pacing


class Priority(enum.IntEnum):
    """How much a reading matters, least first."""

    ROUTINE = 0
    """It is unlikely to show anything new."""
    NEEDED = 1
    URGENT = 2
    """A report may be waiting for it."""
    REQUESTED = 3
    """A person is waiting for it. It is not charged to the budget, which detection needs."""


class State(enum.Enum):
    """What a rank is doing, as far as that decides how closely it is watched."""

    STARTING = enum.auto()
    """It works, or is in a usual pause, but has not trained without a break for long."""
    LEARNING = enum.auto()
    """It has begun to train, and too few dumps show where it usually is."""
    STEADY = enum.auto()
    """Its calls go on, and its probe will tell of a standstill at once."""
    STEADY_UNCOUNTED = enum.auto()
    """It trains without a break, but only a reading can find a standstill."""
    MAKES_NO_CALLS = enum.auto()
    """It works, but makes no calls. If all ranks do so, only their steps show a standstill."""
    SERVING = enum.auto()
    """It belongs to an inference server. Such a rank polls for requests, for days on end."""
    PAUSED = enum.auto()
    """It has just fallen quiet for longer than is usual."""
    LOOPING = enum.auto()
    """It shows no work, but its last dump found a new stack or a changed counter."""
    HUNG = enum.auto()
    """It shows no work, and its main thread polls or spins."""
    ASLEEP = enum.auto()
    """It shows no work, and its main thread has not run since its last dump."""
    SHORT_OF_MEMORY = enum.auto()
    """Its job has used half of its memory, or soon will. This row applies on top of another."""
    ASKED_FOR = enum.auto()
    """A request to kill it waits for fresh readings. This row applies on top of another."""


class Every(NamedTuple):
    """An interval in seconds, which may grow with the time that a rank has spent in its state."""

    least_s: float
    most_s: float = 0.0
    growth: float = 0.0
    """Between the two bounds, the interval is this share of that time."""

    def after(self, lasted_s: float) -> float:
        """Return the interval for a state that has lasted for so long."""
        return max(self.least_s, min(self.growth * lasted_s, self.most_s))


class Row(NamedTuple):
    """How often each reading is taken of a rank in one state."""

    round: Every
    """The node's processes, memory and load of GPUs, the probe's samples, and a heartbeat."""
    reading: Every
    """The rank's threads in /proc, and the memory, processes and NVLink traffic of GPUs."""
    children: Every
    """Its children in /proc. While it shows no work, they are always read along with it."""
    dump: Every
    """The stacks of all its threads. A process that has not run since its last one needs none."""
    node_dump: Every
    """A dump of whichever of the node's ranks has gone longest without one."""
    child_dump: Every
    """The stacks of a child that may have moved, with py-spy."""
    priority: Priority
    """Of its dumps."""


def _row(*intervals: float | Every, priority: Priority = Priority.NEEDED) -> Row:
    round_, reading, children, dump, node_dump, child_dump = (
        each if isinstance(each, Every) else Every(each) for each in intervals
    )
    return Row(round_, reading, children, dump, node_dump, child_dump, priority)


NEVER = math.inf
_STILL = Every(1.0, 2.0, 1 / 32)
"""Readings stay a second apart until a stall of the default length has been reported."""
_HUNG = Every(2.0, 5.0, 1 / 15)
_CHILD = Every(3.0, 120.0, 1 / 2)
_STEPS = Every(2.0, math.inf, 1 / 10)
_SERVER = Every(4.0, 10.0, 1 / 5)
_ROUTINE = Priority.ROUTINE

# Intervals are in seconds. The coordinator takes an agent for lost after 5 s without a heartbeat,
# and a rank to have left its training after 10 s without a call. See also pacing.STACK_FRESH_S.
# fmt: off
SCHEDULE = {
    #                            round   reading childr. dump     node   child
    State.STARTING:         _row(1,      1,      8,      NEVER,   4,     NEVER),
    State.LEARNING:         _row(1,      1,      8,      1,       4,     NEVER, priority=_ROUTINE),
    State.STEADY:           _row(3,      8,      30,     NEVER,   30,    NEVER),
    State.STEADY_UNCOUNTED: _row(3,      3,      30,     NEVER,   4,     NEVER),
    State.MAKES_NO_CALLS:   _row(1,      1,      8,      _STEPS,  4,     NEVER),
    State.SERVING:          _row(_STILL, _STILL, 8,      _SERVER, NEVER, _SERVER),
    State.PAUSED:           _row(1,      1,      1,      1,       4,     _CHILD),
    State.LOOPING:          _row(1,      1,      1,      8,       4,     _CHILD),
    State.HUNG:             _row(_STILL, _STILL, _STILL, _HUNG,   30,    _CHILD),
    State.ASLEEP:           _row(_STILL, _STILL, _STILL, 10,      30,    _CHILD, priority=_ROUTINE),
    State.SHORT_OF_MEMORY:  _row(1,      1,      1,      1,       NEVER, 2),
    State.ASKED_FOR:        _row(1,      1,      1,      NEVER,   NEVER, NEVER),
}
# fmt: on

SLACK_S = 0.2
"""Rounds are not evenly spaced. Without this slack, a reading would often slip a whole round."""

# When a rank passes from one state to another.
STEADY_AFTER_S = 10.0
"""A rank is steady after training for this long. By then its first dumps have been taken."""
UNCOUNTED_STEADY_AFTER_S = 20.0
"""A rank whose calls are not counted must train for this long without a break."""
NO_CALLS_AFTER_S = 2.0
"""A rank that works for this long without a call has left its usual loop."""
PAUSED_FOR_S = 8.0
"""A rank counts as paused, and not as hung, until it has outlasted its usual pause by this."""
NEW_PAUSE_S = 15.0
"""For this long after a rank's last work, its readings may draw on the savings of the budget."""
PORTS_AFTER_S = 3.0
"""The states of InfiniBand ports are read along with a rank that has been paused for this long."""

# Dumps that depart from the table.
URGENT_DUMPS = 3
"""The first dumps of a pause are urgent. It takes this many to tell if a running thread moves."""
RETRY_DUMP_S = 1.0
"""A first dump, and one after a torn dump, is taken this soon."""
FAILING_DUMP_S = 10.0
"""Dumps that fail again and again are this far apart."""
CHILD_DUMP_AFTER_S = 2.0
"""A rank must have shown no work for this long before its children are dumped."""
THREAD_SEARCH = Every(1.0, 300.0, 1 / 2)
"""Dumps of a rank that makes calls, for as long as its sampled thread does not seem to."""
FULL_NODE_RANKS = 5
"""From this many ranks on, a node takes its turns as rarely as a steady one, to save CPU time."""

# The second reading of a standstill that a probe has told of. See `ranks/confirmation.py`.
CONFIRM_AFTER_S = pacing.THREAD_STILL_S + 0.02
"""From the first reading, or from a record, to the second."""
CONFIRM_COUNTS_STILL_S = pacing.COUNTED_STILL_S + 0.02
"""The counts must have stood for this long by then."""
CONFIRM_WITHIN_S = 1.5
"""After this long, the rounds are as quick."""
SHORTEST_READING_GAP_S = 0.15
"""Over less than this, a thread that polls would look like one that works."""

# Series of samples. Where there is no probe, py-spy takes them of one rank after another.
PROBE_SERIES_S = 3.0
"""The probe's samples are collected this often."""
SERIES_S = 4
SERIES_RATE = 20
"""Samples a second."""
REQUESTED_SERIES_SAMPLES, KERNEL_LOOKS = 400, 200
"""A requested series has so many samples, and may ask the kernel so often where a thread sleeps."""
_CHEAP_THREADS, _LEAST_RATE_SHARE = 10, 1 / 4
"""py-spy reads every thread for each sample, so a process with more gets fewer, down to this."""
FIRST_CLOSE_WATCH_S, CLOSE_WATCH_S = 120.0, 60.0
"""Series stay frequent for at least this long at a job's start, and after a surprise."""

# A profile, which a person has asked for. Its rates are as high as its budget allows.
PROFILE_ROUND_S, PROFILE_MOST_ROUNDS = 2.0, 20
"""A long profile has longer rounds, and not more of them."""
PROFILE_MOST_AT_ONCE = 16
"""No more processes are sampled in one round."""
PROFILE_LEAST_RATE, PROFILE_MOST_RATE = 5, 50
"""Samples a second of one process. py-spy notices a request to stop only at its next sample."""
PROFILE_FIRST_RATE_IN_ALL = 200
"""Samples a second of all processes together, until a round has shown what they cost."""
PROFILE_ROUND_SAMPLES = 200
"""A round takes at most so many of one process, so a long profile is no larger than a short one."""


def series_rate(wanted: float, threads: int) -> int:
    """Return the samples a second that py-spy is to take of a process with so many threads."""
    return math.ceil(wanted * max(_LEAST_RATE_SHARE, _CHEAP_THREADS / max(_CHEAP_THREADS, threads)))


def series_interval_s(ranks: int, *, is_close: bool) -> float:
    """Return the time from the start of one series to the next, for a job with so many ranks.

    Under close watch, a few ranks are sampled without a gap, and many with gaps of 9 s. Otherwise
    series start up to 34 s apart, so long as each rank has a turn within 280 s.
    """
    close_s = SERIES_S + min(9.0, max(0, ranks - 3) ** 2)
    return close_s if is_close else max(close_s, min(34.0, 280.0 / ranks))
