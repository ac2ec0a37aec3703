"""How many heartbeats a second the coordinator asks for, going by what they cost it."""

RATES = (600, 400, 300, 200)
"""All agents together send about one of these numbers of heartbeats a second."""
_MOST_SHARE, _AMPLE_SHARE = 0.25, 0.18
"""The rate falls if decoding takes over the first share of a core, and rises up to the second."""
_MEASURED_HEARTBEATS = 4000
"""The rate changes only after this many heartbeats, since every agent must be told."""


class HeartbeatRate:
    """Keeps heartbeats, with gRPC's part, to under half a core. Diagnosis and queries need room."""

    def __init__(self) -> None:
        self._per_s = RATES[0]
        self._heartbeats, self._cpu_s = 0, 0.0

    def interval_s(self, agents: int) -> float:
        return float(1 + agents // self._per_s)

    def measure(self, cpu_s: float) -> None:
        """Note the processor time that one heartbeat took, and change the rate if it is time."""
        self._heartbeats += 1
        self._cpu_s += cpu_s
        if self._heartbeats >= _MEASURED_HEARTBEATS:
            cost_s = self._cpu_s / self._heartbeats
            affordable = (
                rate
                for rate in RATES
                if rate * cost_s <= (_AMPLE_SHARE if rate > self._per_s else _MOST_SHARE)
            )
            self._per_s = next(affordable, RATES[-1])
            self._heartbeats, self._cpu_s = 0, 0.0
