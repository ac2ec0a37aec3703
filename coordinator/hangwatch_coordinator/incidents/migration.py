"""Brings what earlier releases stored into today's form, as it is loaded.

Nothing else in hangwatch knows of an earlier form. The stored files are never rewritten.
"""

import re
from typing import Any

StoredFields = dict[str, Any]
"""One object of a stored JSON file, before it is checked."""


def migrate_evidence(evidence: StoredFields) -> None:
    """Change the contents of an evidence file of any released format into today's, in place."""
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
