"""Takes the stacks that faulthandler prints of a living process for a dump of py-spy's."""

from hangwatch_coordinator.offline.logs.events import Writer
from hangwatch_coordinator.offline.logs.tracebacks import ThreadDump, frames_at
from hangwatch_coordinator.offline.py_spy.dumps import DumpedProcess, DumpedThread
from hangwatch_coordinator.offline.py_spy.streams import labels_of


def as_dump(writer: Writer, dump: ThreadDump) -> DumpedProcess:
    """Return the stacks as a process with no pid or thread ids, and with no thread that runs."""
    labels = labels_of(f"{writer.prefix} ") if writer.rank is None else (f"rank{writer.rank}",)
    threads = [
        DumpedThread(0, "", False, frames_at(each)) for each in reversed(dump.threads) if each
    ]
    return DumpedProcess(0, labels, threads, file=dump.where.file)
