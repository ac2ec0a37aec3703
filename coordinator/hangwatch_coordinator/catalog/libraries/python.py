"""Python's standard library."""

from hangwatch_coordinator.catalog.library import Library, Mark

PYTHON = Library(
    marks={
        Mark.POOL_THREAD: r"^concurrent/futures/thread\.py:_worker$"
        r"|^multiprocessing/pool\.py:worker$",
        Mark.POOL_PROCESS: r"^concurrent/futures/process\.py:_process_worker$"
        r"|^multiprocessing/pool\.py:worker$",
        Mark.SENDER_THREAD: r"^multiprocessing/(?:queues\.py:_feed|resource_sharer\.py:_serve)$",
        Mark.HELPER_PROCESS: r"^multiprocessing/(?:resource_tracker|forkserver)\.py:main$"
        r"|^multiprocessing/managers\.py:_run_server$",
    },
)
