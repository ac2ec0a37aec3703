"""Python's standard library."""

from hangwatch_coordinator.catalog.library import Library, Mark
from hangwatch_coordinator.model.terms import Wait

PYTHON = Library(
    packages=(),
    waits={
        Wait.EXITING: r"^threading\.py:_shutdown$|^multiprocessing/util\.py:_exit_function$",
        Wait.STDIN: r"^(?:pdb|bdb|cmd|code|getpass)\.py:",
        Wait.BARRIER: r"(?<=^multiprocessing/synchronize\.py:wait_for\n)threading\.py:_wait$",
        Wait.CHILD: r"^subprocess\.py:|^multiprocessing/managers\.py:"
        r"|^multiprocessing/popen_(?:spawn_posix\.py:|forkserver\.py:|fork\.py:(?:wait|poll)$)"
        r"|^multiprocessing/pool\.py:(?:get|wait|next|join|terminate)$"
        r"|^multiprocessing/process\.py:join$",
        Wait.JOIN: r"^threading\.py:(?:join|_wait_for_tstate_lock)$",
        Wait.FUTURE: r"^concurrent/futures/_base\.py:(?:result|wait|as_completed|exception)$",
        Wait.QUEUE: r"^(?:multiprocessing/)?queues?\.py:(?:get|put|join)$"
        r"|^threading\.py:wait(?:_for)?$",
        Wait.LOCK: r"^(?:threading|multiprocessing/synchronize|logging/__init__)\.py:"
        r"(?:acquire|__enter__|wait)$",
    },
    innermost_waits={Wait.IO: r"^(?:socket|ssl|selectors|multiprocessing/connection)\.py:"},
    marks={
        Mark.DEBUGGER: r"^(?:pdb|bdb|code)\.py:",
        Mark.POOL_THREAD: r"^concurrent/futures/thread\.py:_worker$"
        r"|^multiprocessing/pool\.py:worker$",
        Mark.POOL_PROCESS: r"^concurrent/futures/process\.py:_process_worker$"
        r"|^multiprocessing/pool\.py:worker$",
        Mark.HELPER_PROCESS: r"^multiprocessing/(?:resource_tracker|forkserver)\.py:main$"
        r"|^multiprocessing/managers\.py:_run_server$",
    },
)
