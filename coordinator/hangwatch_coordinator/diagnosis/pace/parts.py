"""Tells which part of a job's time one sampled stack belongs to.

Libraries' frames and the shape of the code count before names. The training loop is the loop around
a backward pass. What the job does in it only now and then, or outside it, is a pause in training.
"""

from collections.abc import Iterator
from typing import NamedTuple

from hangwatch_coordinator.catalog import phases
from hangwatch_coordinator.catalog.phases import Phase
from hangwatch_coordinator.model.assessment import StepKey
from hangwatch_coordinator.model.stacks import Frame, Stack
from hangwatch_coordinator.model.terms import Term, Wait
from hangwatch_coordinator.model.time_spent import Part
from hangwatch_proto.counter_names import is_named_step
from hangwatch_proto.frames import uses
from hangwatch_proto.frames.facts import BRANCHES, LOOPS, Block, BlockKind, object_id

Site = tuple[str, int]
"""A line of the job's code, or the header of a block: its file and its number."""

_PART_OF_PHASE = {Phase.EVALUATE: Part.EVALUATION, Phase.SAVE: Part.CHECKPOINT}
_HELPER_WAITS = (Wait.QUEUE, Wait.FUTURE, Wait.JOIN, Wait.CHILD, Wait.FILE_LOCK, Wait.STDIN)
_CACHED_STACKS = 512


class StepUse(Term):
    """What a moment within a training step goes to. No value equals one of `Part`."""

    WORK = "step work"
    SYNC = "step sync"
    """A backward pass or a wait for the GPU. It is work, unless another rank is late."""
    PEERS = "step peers"
    DATA = "step data"
    IO = "step io"
    HELPER = "step helper"
    """A wait for another thread or process, whose work is not seen."""


Use = StepUse | Part
"""What a moment goes to: something within a step, or a pause in training."""

_STEP_USES = {
    uses.Use.COLLECTIVE: StepUse.PEERS,
    uses.Use.SYNC: StepUse.SYNC,
    uses.Use.LOADING: StepUse.DATA,
}


class Meaning(NamedTuple):
    """What a sampled stack says about the moment at which it was taken."""

    use: Use
    pause: Part | None = None
    """What it is instead, if the job stays at `site` for longer than its steps take."""
    site: Site | None = None
    is_in_loop: bool = False
    """It shows that training has begun."""


class _Position(NamedTuple):
    """A block of the job's code that a stack is in, with the frame that is in it."""

    depth: int
    """Of the frame, from the outermost."""
    frame: Frame
    block: Block

    @property
    def site(self) -> Site:
        return self.frame.file, self.block.line


class TrainingLoop:
    """Learns from a job's samples where its training loop is, and reads samples by that."""

    def __init__(self) -> None:
        self._has_seen_backward = False
        self._blocks: set[Site] = set()
        """All blocks in which the job was seen to train."""
        self._functions: set[tuple[str, str]] = set()
        self._outer_loops: set[Site] = set()
        """Those of its loops that have another within, as the loop over epochs does."""
        self._paused_blocks: dict[Site, Part] = {}
        """The innermost loops, and the branches, in which it was seen to evaluate or to save."""
        self._learned: set[tuple[Stack, Wait, StepKey | None]] = set()
        self._meanings: dict[tuple[Stack, Wait], Meaning] = {}

    def learn(self, stack: Stack, wait: Wait, step_key: StepKey | None) -> None:
        """Take in a sample. Until a backward pass is seen, a reduction or a step shows the loop."""
        if (stack, wait, step_key) in self._learned:
            return
        if len(self._learned) > _CACHED_STACKS:
            self._learned = set()
        self._learned.add((stack, wait, step_key))
        self._meanings = {}
        positions = list(_positions(stack))
        loops = [each.site for each in positions if each.block.kind in LOOPS]
        is_backward = wait is Wait.BACKWARD or phases.updates_model(stack)
        if not is_backward and (shown := shown_pause(stack)):
            branches = [each.site for each in positions if each.block.kind in BRANCHES]
            self._paused_blocks.update(dict.fromkeys((*loops[-1:], *branches), shown))
            return
        if is_backward and not self._has_seen_backward:
            self._has_seen_backward = True
            self._blocks, self._functions, self._outer_loops = set(), set(), set()
        elif not is_backward:
            if self._has_seen_backward or not loops:
                return
            if not phases.reduces(stack):
                if (counted := _loop_of_step(positions, step_key)) is None:
                    return
                positions = positions[: counted + 1]
                loops = [each.site for each in positions if each.block.kind in LOOPS]
        if phases.trainer_depth(stack) is None:
            self._blocks.update(each.site for each in positions)
            self._outer_loops.update(loops[:-1])
        frames = stack.own_frames[::-1][: None if is_backward else positions[-1].depth + 1]
        self._functions.update((frame.file, frame.function) for frame in frames)

    def meaning_of(self, stack: Stack, wait: Wait) -> Meaning:
        if (meaning := self._meanings.get((stack, wait))) is None:
            meaning = self._meanings[stack, wait] = self._read(stack, wait)
        return meaning

    def goes_with_a_pause(self, stack: Stack) -> bool:
        """Return whether a stack is in a block that evaluates or saves, and never trains.

        That holds however short the pause is, and also for the loading and the barrier around it.
        """
        depth = phases.trainer_depth(stack)
        return any(
            each.site in self._paused_blocks and not self._knows(each)
            for each in _positions(stack)
            if not each.frame.location.is_known and (depth is None or each.depth > depth)
        )

    def _read(self, stack: Stack, wait: Wait) -> Meaning:
        if library := _PART_OF_PHASE.get(phases.library_phase_of(stack) or Phase.TRAIN):
            return Meaning(library)
        positions = list(_positions(stack))
        loops = [n for n, e in enumerate(positions) if e.block.kind in LOOPS and self._knows(e)]
        use = _use_in_step(stack, wait, [positions[n] for n in loops])
        if wait is Wait.BACKWARD or phases.updates_model(stack):
            return Meaning(use, is_in_loop=True)
        if (depth := phases.trainer_depth(stack)) is not None:
            stage = phases.trainer_stage_of(stack)
            inside = [each for each in positions if each.depth > depth]
            site, is_beside = (stage.words if stage else "", 0), bool(stage and not stage.phase)
            has_begun = stage is not None
        elif loops:
            loop, inside = positions[loops[-1]], positions[loops[-1] + 1 :]
            site, is_beside = (loop.frame.file, loop.frame.line), loop.site in self._outer_loops
            has_begun = not is_beside
        else:
            pause = self._pause_of(stack, positions)
            return Meaning(pause or (Part.PEERS if use is StepUse.PEERS else Part.OTHER))
        inside = [each for each in inside if not self._knows(each)]
        is_beside |= any(each.block.kind in BRANCHES for each in inside)
        pause = self._pause_of(stack, inside)
        if pause and is_beside and phases.phase_of(stack) in _PART_OF_PHASE:
            return Meaning(pause)
        if pause is None and (not is_beside or use in (StepUse.PEERS, StepUse.SYNC, StepUse.DATA)):
            return Meaning(use, is_in_loop=has_begun)
        site = next((e.site for e in inside if e.block.kind in (*BRANCHES, *LOOPS)), site)
        return Meaning(use, pause or Part.OTHER, site, has_begun)

    def _knows(self, position: _Position) -> bool:
        return position.site in self._blocks

    def _pause_of(self, stack: Stack, positions: list[_Position]) -> Part | None:
        """Return the pause that a stack shows, or else the one that the code around it shows."""
        if shown := shown_pause(stack):
            return shown
        for each in reversed(positions):
            is_own_loop = each.block.kind in LOOPS and not self._knows(each)
            if is_own_loop and (part := self._paused_blocks.get(each.site)):
                return part
        for frame in stack.own_frames:
            facts = frame.facts
            if (frame.file, frame.function) in self._functions or frame.function == "<module>":
                break
            if facts.function_saves != facts.function_evaluates and self._functions:
                return Part.CHECKPOINT if facts.function_saves else Part.EVALUATION
        return None


def _positions(stack: Stack) -> Iterator[_Position]:
    """Yield the blocks that a stack is in, the outermost first."""
    for depth, frame in enumerate(reversed(stack.own_frames)):
        yield from (_Position(depth, frame, block) for block in frame.facts.blocks)


def _loop_of_step(positions: list[_Position], step_key: StepKey | None) -> int | None:
    """Return which of these blocks is the loop whose variable counts the job's steps, if any is."""
    if step_key is None or not is_named_step(step_key[1]):
        return None
    function, variable = step_key[0], object_id(step_key[1])
    loops = (
        number
        for number, (_, frame, block) in enumerate(positions)
        if block.kind in LOOPS and frame.function == function
        if variable in frame.facts.loop_targets
    )
    return max(loops, default=None)


def shown_pause(stack: Stack) -> Part | None:
    """Return the pause that a stack shows by its frames, its names or its lack of gradients."""
    named = _PART_OF_PHASE.get(phases.phase_of(stack) or Phase.TRAIN)
    return named or (Part.EVALUATION if phases.is_without_gradients(stack) else None)


def _use_in_step(stack: Stack, wait: Wait, loops: list[_Position]) -> StepUse:
    """Refine the shared use of a stack, by telling apart kinds of loading and kinds of work.

    A loader that waits for peers or for the GPU is not slow itself, so that wait keeps its own use.
    Data also comes from other loaders than torch's: a rank that is on the header of its loop over
    data is getting the next batch.
    """
    use = uses.use_of((frame.file for frame in stack.frames), wait)
    if use is uses.Use.LOADING and (inside := uses.use_of_wait(wait)).is_wait:
        use = inside
    if use in _STEP_USES:
        return _STEP_USES[use]
    on_headers = (e.block.kind is BlockKind.FOR and e.frame.line == e.block.line for e in loops)
    if phases.loads_data(stack) or any(on_headers):
        return StepUse.DATA
    frame = stack.user_frame
    if wait is Wait.IO or (frame and frame.facts.uses_files):
        return StepUse.IO
    return StepUse.HELPER if wait in _HELPER_WAITS else StepUse.WORK
