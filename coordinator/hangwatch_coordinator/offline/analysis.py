"""From paths to incident documents."""

from collections.abc import Sequence
from pathlib import Path, PurePath

from hangwatch_coordinator.catalog.errors import OUT_OF_MEMORY
from hangwatch_coordinator.diagnosis.diagnose import diagnose
from hangwatch_coordinator.diagnosis.saved import diagnose_saved
from hangwatch_coordinator.explain.wording import counted, sentence
from hangwatch_coordinator.export.incident import incident_document, timestamp
from hangwatch_coordinator.incidents import store
from hangwatch_coordinator.model.documents import Document
from hangwatch_coordinator.model.findings import Diagnosis, NoHangShown
from hangwatch_coordinator.model.thresholds import Thresholds
from hangwatch_coordinator.offline.inputs import Inputs, OnProgress
from hangwatch_coordinator.offline.logs.attempts import Attempt, merged
from hangwatch_coordinator.offline.logs.evidence import LoggedJob, describe_kill, job_kills
from hangwatch_coordinator.offline.py_spy.caveats import add_caveats
from hangwatch_coordinator.offline.py_spy.processes import NOW
from hangwatch_coordinator.offline.py_spy.snapshot import DumpedJob, job_of
from hangwatch_coordinator.offline.saved_job import saved_job
from hangwatch_coordinator.offline.source_code import SourceCode

NO_FAULT = "none"
"""The kind of a document that only shows where the ranks were."""
_SHOWN_NOTES = 3
_LOOKED_FOR = (
    "timeouts of NCCL, gloo and the store",
    "uncaught exceptions and faulthandler's stacks",
    "exits reported by torchrun, srun, mpirun, DeepSpeed, torch.multiprocessing and the shell",
    "Slurm's time limit, cancellations and OOM kills",
    "OOM kills in the kernel's log",
    "Flight Recorder and py-spy dumps",
)


def analyze(
    paths: Sequence[Path], source: SourceCode, on_progress: OnProgress = lambda done, total: None
) -> Document:
    """`incidents` has one for each that was saved, and one for each failed attempt in the logs."""
    inputs = Inputs(source)
    inputs.read(paths, on_progress)
    found = _diagnosed(inputs, paths[0].name if str(paths[0]) != "-" else "standard input")
    notes = inputs.notes[:_SHOWN_NOTES]
    if more := len(inputs.notes[_SHOWN_NOTES:]):
        notes.append(f"{counted(more, 'more file')} could not be used in full.")
    for document in found[-1:]:
        document["observed"] += notes
    incidents = inputs.incidents + found
    return {"incidents": incidents, "nothing_found": None if incidents else _nothing(inputs, notes)}


def _diagnosed(inputs: Inputs, name: str) -> list[Document]:
    """Dumps are taken to be of the last attempt."""
    attempts, kills = merged(inputs.logs), job_kills(inputs.kernel_kills)
    # A healthy job may print faulthandler's stacks now and then, beside better ones or none.
    processes = inputs.stack_dumps or inputs.faulthandler_dumps
    stacks = (
        job_of(processes, is_alone=not (attempts or inputs.recorder_dumps)) if processes else None
    )
    if not attempts and not inputs.recorder_dumps:
        if stacks:
            return [_of_stacks(stacks)]
        if kills:
            attempt = Attempt(endings={OUT_OF_MEMORY: kills[-1].where})
            document = _of_attempt(attempt, inputs, name, None, is_last=True)
            document["observed"] += [sentence(describe_kill(k)) for k in kills[-_SHOWN_NOTES:]]
            return [document]
        return []
    attempts = attempts or [Attempt()]
    return [
        _of_attempt(each, inputs, name, stacks, is_last=each is attempts[-1]) for each in attempts
    ]


def _of_attempt(
    attempt: Attempt, inputs: Inputs, name: str, stacks: DumpedJob | None, *, is_last: bool
) -> Document:
    log = LoggedJob(attempt, inputs.kernel_kills)
    dumps = inputs.recorder_dumps if is_last else []
    job, notes = saved_job(PurePath(name).name, log, dumps, stacks if is_last else None)
    job.attempt = attempt.number
    job.is_abridged |= is_last and inputs.has_cut_dump
    document = _document(diagnose_saved(job, NOW))
    document["observed"] += map(sentence, notes)
    document["nodes"] = [node for node in document["nodes"] if node["name"]] or document["nodes"]
    numbered_by = "logs" if log.ranks else "file names and labels"
    return document | {"ranks_numbered_by": numbered_by, "is_world_size_known": job.is_size_known}


def _of_stacks(stacks: DumpedJob) -> Document:
    diagnosis = diagnose(stacks.job, Thresholds(), NOW)
    document = _document(diagnosis)
    add_caveats(document, diagnosis.findings[0], stacks)
    return document | {"ranks_numbered_by": stacks.numbered_by}


def _document(diagnosis: Diagnosis) -> Document:
    (finding,) = diagnosis.findings
    document = incident_document(
        diagnosis, finding, incident_id=store.new_incident_id(), opened_at=timestamp()
    )
    for culprit in document["culprits"]:
        culprit["pid"] = culprit["pid"] or None
    return document | ({"kind": NO_FAULT} if isinstance(finding, NoHangShown) else {})


def _nothing(inputs: Inputs, notes: list[str]) -> Document:
    if last := inputs.last_caught:
        caught = f"{counted(inputs.caught, 'traceback')} seemed to be caught and logged."
        notes = [f"{caught} The last is at {last.where}: {last.text}", *notes]
    return {
        "files": inputs.text_files,
        "lines": inputs.lines,
        "looked_for": list(_LOOKED_FOR),
        "observed": notes,
    }
