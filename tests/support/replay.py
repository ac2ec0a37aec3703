"""Plays a recording of heartbeats to the real engine, on the recording's own clock."""

from hangwatch.recordings.expectation import Report
from hangwatch_coordinator.incidents.adoption import UnownedIncidents
from hangwatch_coordinator.incidents.publisher import Publisher
from hangwatch_coordinator.incidents.store import Store
from hangwatch_coordinator.tracking.engine import TICK_S, Engine
from hangwatch_proto import watch_pb2 as pb

_EPOCH = 1000.0


class _TimedPublisher(Publisher):
    """Notes when, by the recording's clock, each change was published."""

    def __init__(self, store):
        super().__init__(store, ())
        self.now, self.published = 0.0, []

    def publish(self, change, document, *evidence):
        self.published.append(Report(self.now, change, document))
        super().publish(change, document, *evidence)


def replay(recording, policy, state_dir, send=lambda command: None):
    """What was published, and the most ranks that any job was seen to have."""
    store = Store(state_dir)
    publisher = _TimedPublisher(store)
    engine = Engine(
        policy, publisher, UnownedIncidents(store, state_dir), _EPOCH, cpu_clock=lambda: 0.0
    )
    streams, most_ranks = {}, 0

    def run_until(at):
        while publisher.now + TICK_S <= at:
            publisher.now += TICK_S
            engine.tick(_EPOCH + publisher.now)

    for at, number, data in recording.events:
        run_until(at)
        if number not in streams:
            streams[number] = engine.connect(send)
        if data:
            engine.receive(streams[number], pb.Heartbeat.FromString(data), _EPOCH + at)
        else:
            engine.disconnect(streams[number])
        most_ranks = max([most_ranks, *(len(job.uids) for job in engine.monitors)])
    run_until(recording.ended_at)
    publisher.drain(30)
    return publisher.published, most_ranks
