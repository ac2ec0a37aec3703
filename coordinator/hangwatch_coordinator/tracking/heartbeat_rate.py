"""How many heartbeats a second the coordinator asks for, going by what they cost it."""

RATES = (600, 400, 300, 200)
"""In all. A slow processor, or agents with much to tell, get one of the lower ones."""
_MOST_SHARE, _AMPLE_SHARE = 0.25, 0.18
"""Of a core, for decoding. The rate falls above the first, and rises only as far as the second."""
_MEASURED_HEARTBEATS = 4000
"""A change has to be sent to every agent, so it should rest on many."""


class HeartbeatRate:
    """Keeps heartbeats, with gRPC's part, to under half a core. Diagnosis and queries need room."""

    def __init__(self) -> None:
        self._per_s = RATES[0]
        self._heartbeats, self._cpu_s = 0, 0.0

    def interval_s(self, agents: int) -> float:
        return float(1 + agents // self._per_s)

    def measure(self, cpu_s: float) -> None:
        """One more has been decoded, for this much processor time."""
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
