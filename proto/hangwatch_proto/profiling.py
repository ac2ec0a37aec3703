"""What both sides of profile.proto keep to."""

from hangwatch_proto.release import service_name

SERVICE = service_name("Profiler")

SHORTEST_S, LONGEST_S = 1.0, 600.0
FRAMES_PER_NODE = 20_000
CALLS_PER_NODE = 200_000
"""Beyond either, a sample counts for the innermost of its callers that is already known."""
UNPACKED_BYTES = 64 << 20
