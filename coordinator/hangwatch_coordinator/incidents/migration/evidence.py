"""Migrates the evidence file of a stored incident."""

import re
from typing import Any

from hangwatch_proto.frames.facts import Block, BlockKind, object_id
from hangwatch_proto.frames.statements import read_header, read_lines

FORMAT = 2
"""That of the evidence files which this release writes."""

StoredFields = dict[str, Any]
"""One object of a stored JSON file, before it is checked."""

_FRAME_FIELDS = (
    "file", "line", "function", "source", "hands_to", "polls", "edited",
    "library_path", "exit_source", "is_one_sided",
)  # fmt: skip
"""Format 1 stored a frame as a list of these. The last three may be missing."""


def migrate_evidence(evidence: StoredFields) -> None:
    """Change the contents of an evidence file of any released format into today's, in place.

    Raises ValueError for a later format.
    """
    if evidence["format"] == 1:
        _rename_fields(evidence["job"])
        _complete_records(evidence)
        evidence["stacks"] = [list(map(_frame_from, stack)) for stack in evidence["stacks"]]
        evidence["format"] = FORMAT
    if evidence["format"] != FORMAT:
        raise ValueError(f"format {evidence['format']!r} needs a newer hangwatch")


def _rename_fields(job: StoredFields) -> None:
    _rename(job, parts="nodes")
    for node in job.get("nodes", ()):
        _rename(node, node="name")
    for rank in job["ranks"]:
        for gpu in rank.get("gpus", ()):
            _rename(gpu, picture="activity", picture_since="activity_since")


def _rename(fields: StoredFields, **new_names: str) -> None:
    for old in new_names.keys() & fields.keys():
        fields[new_names[old]] = fields.pop(old)


def _frame_from(values: list[Any]) -> StoredFields:
    """Return a frame by field name, with the facts that its stored lines of text show."""
    frame = dict(zip(_FRAME_FIELDS, values, strict=False))
    facts = read_lines(tuple((line, text) for line, text in frame["source"]))
    exits = [_exit_at(line, text) for line, text in frame.get("exit_source", ())]
    frame["facts"] = facts._asdict() | {
        "knows_function": bool(frame["source"]),
        "blocks": [block._asdict() for block in facts.blocks],
        "is_one_sided": frame.pop("is_one_sided", False),
        "loop_exits": [block._asdict() for block in exits],
        "hands_to": list(map(object_id, frame.pop("hands_to"))),
        "polls": frame.pop("polls"),
    }
    return frame


def _exit_at(line: int, text: str) -> Block:
    header = read_header(line, text)
    return header.block if header else Block(BlockKind.IF, line)


def _complete_records(evidence: StoredFields) -> None:
    """Add what the records of the first releases lack, and make records of their summaries."""
    job = evidence["job"]
    for rank in job["ranks"]:
        summaries = rank.pop("collectives", None)
        if record := rank.get("record"):
            for group in filter(None, (*record.get("groups", ()), record.get("joining"))):
                # Only this backend was known to queue its calls on a stream.
                if group.get("backend") == "nccl":
                    group.setdefault("on_stream", True)
        elif summaries:
            histories = evidence.setdefault("histories", [])
            rank["record"] = _record_from(summaries, job["world_size"], histories)


def _record_from(
    summaries: list[StoredFields], world_size: int, histories: list[Any]
) -> StoredFields:
    """Return the record of a rank that has only a summary of each group, and add its history.

    A summary has the oldest unfinished call, and of the newest call only the number.
    """
    groups, sequences, unfinished = [], [], []
    calls: list[StoredFields] = []
    for index, summary in enumerate(summaries):
        members = [0, world_size, 1] if summary["group"] == "0" else []
        groups.append({"name": summary["group"], "members": members})
        if summary["pending"]:
            unfinished.append(len(calls))
        calls.append({"group": index, "operation": summary["operation"]})
        if shape := re.fullmatch(r"(\d{1,20}) (.*)s", summary["shape"]):
            calls[-1] |= {"elements": int(shape[1]), "dtype": shape[2]}
        sequences.append(summary["sequence"])
        if summary["last_sequence"] > summary["sequence"]:
            calls.append({"group": index, "operation": ""})
            sequences.append(summary["last_sequence"])
    histories.append([calls, list(range(len(calls))), sequences])
    return {"groups": groups, "history": len(histories) - 1, "unfinished": unfinished}
