"""Simulated profiles: samples drawn at random from shares that the caller chooses."""

import random

from hangwatch_agent.base.frames import Place
from hangwatch_agent.base.masking import Masker
from hangwatch_agent.stacks.recording import RecordedThread
from hangwatch_agent.stacks.source import Frame
from hangwatch_agent.tracking.on_request.profile_samples import NodeSamples, Target
from hangwatch_agent.tracking.on_request.profiler import NodeProfile
from hangwatch_agent.transport.profile_delivery import pack
from hangwatch_coordinator.diagnosis.pace.profile.verdict import profile_of
from hangwatch_coordinator.export.profile import profile_document
from hangwatch_coordinator.rpc.samples import SampleReader
from hangwatch_proto import profile_pb2 as pb

RANKS_PER_NODE, ROUNDS, RATE = 8, 5, 25
_SAMPLES_PER_ROUND = 2 * RATE


def own(line, function="train"):
    return Place("/srv/train.py", line, function)


def library(path, function, line=1):
    return Place(f"/venv/lib/python3.11/site-packages/{path}", line, function)


def standard(path, function):
    return Place(f"/usr/lib/python3.11/{path}", 1, function)


MAIN = own(90, "<module>")
FORWARD = (library("torch/nn/modules/linear.py", "forward"), own(20), MAIN)
ALL_REDUCE = (library("torch/distributed/distributed_c10d.py", "all_reduce"), own(22), MAIN)
NEXT_BATCH = (library("torch/utils/data/dataloader.py", "_get_data"), own(19), MAIN)
TOKENIZE = (own(7, "tokenize"), own(21), MAIN)
_WORKER = library("torch/utils/data/_utils/worker.py", "_worker_loop")
IDLE_WORKER = (standard("multiprocessing/queues.py", "get"), _WORKER)
DECODE = (own(12, "__getitem__"), _WORKER)
THREAD = standard("threading.py", "_bootstrap")


def updates(world_size, shares, *, workers=None, threads=None, seed=0):
    """`shares(rank, round)` gives each stack's weight, as do those of a worker and a thread."""
    draw = random.Random(seed)

    def thread(name, weights):
        samples = draw.choices(list(weights), list(weights.values()), k=_SAMPLES_PER_ROUND)
        return RecordedThread(name, samples)

    for first in range(0, world_size, RANKS_PER_NODE):
        ranks, node = range(first, min(world_size, first + RANKS_PER_NODE)), NodeSamples()
        for rank in ranks:
            for number in range(ROUNDS):
                found = [thread("MainThread", shares(rank, number))]
                found += [thread("Thread-1", threads(rank, number))] if threads else []
                node.add(Target(rank, 1, False), number, RATE, found)
                if weights := workers and workers(rank, number):
                    found = [thread("MainThread", weights)]
                    node.add(Target(rank, 2 + number, True), number, RATE, found)
        frames = [Frame(*place) for place in node.places]
        samples = pack(NodeProfile(node, frames, Masker.for_process([], {})))
        yield pb.ProfileUpdate(node=f"gpu-{first // RANKS_PER_NODE}", ranks=ranks, samples=samples)


def analysed(world_size, delivered, name="train.py", lost_to_nobody=0):
    """The profile, and its document."""
    reader = SampleReader()
    for update in delivered:
        reader.read(update)
    profile = profile_of(reader.ranks.values(), lost_to_nobody)
    job = {"id": "1a2b3c4d", "name": name, "attempt": 0, "world_size": world_size}
    return profile, profile_document(
        profile, job | {"duration_s": 10, "lost_percent": None, "lost_to": []}
    )


def document_of(world_size, shares, **options):
    return analysed(world_size, updates(world_size, shares, **options))[1]
