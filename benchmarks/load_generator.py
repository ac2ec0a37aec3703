"""Simulated agents on real gRPC streams, each with a connection of its own.

It prints `connected` once all are. A rank's number on its standard input starts a deadlock.
"""

import asyncio
import contextlib
import gc
import os
import random
import resource
import sys
import time
from pathlib import Path
from typing import Any

from tests.support.heartbeats import SimulatedAgent, SimulatedJob

from hangwatch_agent.transport.heartbeat_timer import next_heartbeat_s
from hangwatch_proto import watch_pb2 as pb
from hangwatch_proto.channel import HEARTBEAT_COMPRESSION, OPTIONS, SERVICE
from hangwatch_proto.tokens import load_token

RECORDS_S = 0.6
"""How long an agent takes to read its ranks' records and to confirm that they still stand."""
_CONNECTING_AT_ONCE = 64


class Stream:
    def __init__(self, agent: SimulatedAgent, call: Any) -> None:
        self._agent, self._call = agent, call
        self._interval_s, self._answers_dump = 1.0, 0
        self._has_news = asyncio.Event()
        self._phase, self._sent_at, self._due_at = random.random(), 0.0, 0.0
        self._timer: asyncio.TimerHandle | None = None

    async def obey(self, command: pb.Command) -> None:
        while isinstance(command, pb.Command):
            if self._agent.obey(command):
                asyncio.get_running_loop().call_later(RECORDS_S, self._has_news.set)
            if command.heartbeat_interval_s:
                self._interval_s = command.heartbeat_interval_s
                if command.needs_no_heartbeat:
                    self._schedule(was_due=False)
                else:
                    self._has_news.set()
            if command.dump.id:
                self._answers_dump = command.dump.id
                self._has_news.set()
            command = await self._call.read()
        raise SystemExit("the coordinator closed a stream")

    async def report(self) -> None:
        """Like an agent: on a round of its own each second, when due, and at once on news."""
        while True:
            self._has_news.clear()
            self._sent_at = time.monotonic()
            heartbeat = self._agent.heartbeat(self._sent_at)
            heartbeat.answers_dump, self._answers_dump = self._answers_dump, 0
            self._schedule(was_due=0 < self._due_at <= self._sent_at)
            await self._call.write(heartbeat)
            await self._has_news.wait()

    def _schedule(self, *, was_due: bool) -> None:
        wait_s = next_heartbeat_s(self._interval_s, was_due=was_due)
        self._due_at = round(self._sent_at + wait_s - self._phase) + self._phase
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_at(self._due_at, self._has_news.set)


async def generate(world_size: int, workers: int, has_probe: int = 0) -> None:
    import grpc  # After hangwatch_proto, which sets it up.

    address = os.environ["HANGWATCH_COORDINATOR"]
    token = load_token(Path(os.environ["HANGWATCH_STATE_DIR"]))
    metadata = [("authorization", f"Bearer {token}")]
    job = SimulatedJob("train.py", world_size, time.monotonic(), workers=workers, probe=has_probe)
    tasks: list[asyncio.Task[None]] = []
    turns = asyncio.Semaphore(_CONNECTING_AT_ONCE)

    async def connect(agent: SimulatedAgent) -> tuple[Stream, pb.Command]:
        async with turns:
            channel = grpc.aio.insecure_channel(address, OPTIONS)
            await channels.enter_async_context(channel)
            call: Any = channel.stream_stream(
                f"/{SERVICE}/Watch", pb.Heartbeat.SerializeToString, pb.Command.FromString
            )(metadata=metadata, compression=HEARTBEAT_COMPRESSION)
            return Stream(agent, call), await call.read()

    async with contextlib.AsyncExitStack() as channels:
        streams = await asyncio.gather(*map(connect, job.agents(timed=True)))
        began = time.monotonic()
        interval_s = max(greeting.heartbeat_interval_s for _, greeting in streams)
        for number, (stream, greeting) in enumerate(streams):
            await asyncio.sleep(began + interval_s * number / len(streams) - time.monotonic())
            tasks += map(asyncio.create_task, (stream.obey(greeting), stream.report()))
        print("connected", flush=True)
        asyncio.get_running_loop().add_reader(
            sys.stdin, lambda: job.deadlock(time.monotonic(), int(sys.stdin.readline()))
        )
        await asyncio.gather(*tasks)


if __name__ == "__main__":
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 1 << 16), most_files))
    gc.disable()
    asyncio.run(generate(*map(int, sys.argv[1:])))
