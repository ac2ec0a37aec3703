"""What one sample's time goes to, in status, in a profile and in the split of a run."""

import pytest

from hangwatch_agent.base.frames import Place
from hangwatch_coordinator.catalog.meaning import meaning_of
from hangwatch_coordinator.diagnosis.pace.parts import StepUse, TrainingLoop
from hangwatch_proto.frames.uses import Use, use_of
from support.evidence import collective, library, own, stack
from support.sampled_jobs import document_of

LOOP = "for step in range(steps):"
LOADER = "torch/utils/data/dataloader.py"
IN_LOADER = library(LOADER, "__next__"), own(21, "batch = fetch()", LOOP)
BACKWARD = stack(library("torch/autograd/graph.py", "backward"), own(21, "loss.backward()", LOOP))


def dataset(line):
    return stack(own(5, line, function="__getitem__"), *IN_LOADER)


CASES = {
    "a loader without workers": (dataset("x = decode(path)"), Use.LOADING, StepUse.DATA),
    "a loader with workers": (
        stack(library(LOADER, "_get_data"), *IN_LOADER),
        Use.LOADING,
        StepUse.DATA,
    ),
    "a loader that waits for the GPU": (dataset("x = x.cuda()"), Use.LOADING, StepUse.SYNC),
    "a loader of the user's": (
        stack(own(5, "x = np.stack(rows)", function="get_batch"), own(21, "get_batch()", LOOP)),
        Use.WORK,
        StepUse.DATA,
    ),
    "a collective": (collective("all_reduce", 21, LOOP), Use.COLLECTIVE, StepUse.PEERS),
    "a new group": (collective("new_group", 21, LOOP), Use.COLLECTIVE, StepUse.PEERS),
    "a backward pass": (BACKWARD, Use.SYNC, StepUse.SYNC),
    "work": (stack(own(21, "y = f(x)", LOOP)), Use.WORK, StepUse.WORK),
}


@pytest.mark.parametrize(("sampled", "use", "in_split"), CASES.values(), ids=CASES)
def test_a_profile_counts_a_sample_as_status_does_and_the_split_refines_that(
    sampled, use, in_split
):
    wait = meaning_of(sampled).wait
    assert use_of((frame.file for frame in sampled.frames), wait) is use

    places = tuple(Place(each.file, each.line, each.function) for each in sampled.frames)
    (rank,) = document_of(1, lambda *_: {places: 1})["ranks"]
    assert rank["data_percent"] == 100 * (use is Use.LOADING)
    assert rank["collective_percent"] == 100 * (use is Use.COLLECTIVE)

    loop = TrainingLoop()
    loop.learn(BACKWARD, meaning_of(BACKWARD).wait, None)
    assert loop.meaning_of(sampled, wait).use is in_split
