"""The call on which an agent answers a request for a profile."""

import queue
import zlib
from collections.abc import Callable

import grpc

from hangwatch_agent.tracking.on_request.profiler import NodeProfile
from hangwatch_proto import profile_pb2 as pb
from hangwatch_proto import profiling
from hangwatch_proto.facts_message import facts_message
from hangwatch_proto.formats.values import clean


class ProfileDelivery:
    """Tells the coordinator at once that the profile has begun, and later sends the samples."""

    def __init__(
        self, channel: grpc.Channel, metadata: tuple[tuple[str, str], ...], request_id: int
    ) -> None:
        self._outbox: queue.SimpleQueue[pb.Delivery | None] = queue.SimpleQueue()
        self._outbox.put(pb.Delivery(id=request_id))
        deliver: grpc.StreamUnaryMultiCallable[pb.Delivery, pb.Receipt] = channel.stream_unary(
            f"/{profiling.SERVICE}/Deliver", pb.Delivery.SerializeToString, pb.Receipt.FromString
        )
        self._call = deliver.future(iter(self._outbox.get, None), metadata=metadata)
        # gRPC cancels a call that nothing refers to, and this callback does until the end.
        self.on_end(lambda: self._outbox.put(None))

    def on_end(self, action: Callable[[], None]) -> None:
        """The call has ended, so nobody waits for the samples any more."""
        self._call.add_done_callback(lambda _: action())

    def refuse(self) -> None:
        self._outbox.put(pb.Delivery(is_busy=True))
        self._outbox.put(None)

    def send(self, profile: NodeProfile | None) -> None:
        try:
            if profile is not None:
                self._outbox.put(pb.Delivery(samples=pack(profile)))
        finally:
            self._outbox.put(None)


def pack(profile: NodeProfile) -> bytes:
    samples = profile.samples
    message = pb.NodeSamples(
        call_parents=[parent for parent, _ in samples.calls],
        call_frames=[frame for _, frame in samples.calls],
        errors=samples.errors,
    )
    for frame in profile.frames:
        message.frames.add(
            file=frame.file,
            line=frame.line,
            function=frame.function,
            text=frame.source[-1][1].strip() if frame.source else "",
            package_path=clean(frame.package_path),
            installed=frame.installed,
            facts=facts_message(frame.facts),
        )
    for target, number, rate, threads in samples.recordings:
        recording = message.recordings.add(
            rank=target.rank, child_pid=target.pid * target.is_child, round=number, rate=rate
        )
        for name, stacks in threads:
            recording.threads.add(
                name=profile.masker.name(name), stacks=list(stacks), counts=stacks.values()
            )
    return zlib.compress(message.SerializeToString())
