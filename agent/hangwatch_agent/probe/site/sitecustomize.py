"""hangwatch's probe. `hangwatch run` puts this folder on the job's PYTHONPATH.

It lets the agent read this process under Yama, reports uncaught exceptions, and answers the
agent's questions from a thread that otherwise sleeps. It uses the standard library of Python 3.7,
imports as little as it can at start-up, and never raises into the job.
"""

from __future__ import annotations

import _thread
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import TracebackType
    from typing import Any, Callable

_PR_SET_PTRACER = 0x59616D61
_MSG_NOSIGNAL = 0x4000
_RECORDERS = ("_dump_nccl_trace_json", "_dump_fr_trace_json")
_RECORD_FIELDS = (
    "process_group", "collective_seq_id", "profiling_name", "input_sizes", "input_dtypes",
    "retired", "state", "is_p2p",
)  # fmt: skip


def _quietly(action: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return action(*arguments)
    except Exception:
        return None


class _Probe:
    def __init__(self, setting: str) -> None:
        pid, self._agent_start, name = setting.split(":")
        self._agent_pid, self._address = int(pid), "\0" + name
        self._main_thread = _thread.get_ident()
        self._prctl: Any = None

    def install(self) -> None:
        import _socket

        self._socket = _socket.socket  # Taken now, before anything like gevent replaces it.
        self._family = _socket.AF_UNIX
        _quietly(self._admit_agent)
        os.register_at_fork(after_in_child=self._after_fork)
        self._next_hook, sys.excepthook = sys.excepthook, self._on_exception
        _thread.start_new_thread(_quietly, (self._serve,))

    def _admit_agent(self) -> None:
        # The start time shows that the pid is still the agent's, and in our PID namespace.
        with open(f"/proc/{self._agent_pid}/stat", "rb") as stat:
            if stat.read().rpartition(b")")[2].split()[19].decode() != self._agent_start:
                return
        if self._prctl is None:
            import ctypes

            self._prctl = ctypes.CDLL(None).prctl
            self._prctl.argtypes = [ctypes.c_int] + [ctypes.c_ulong] * 4
        self._prctl(_PR_SET_PTRACER, self._agent_pid, 0, 0, 0)

    def _after_fork(self) -> None:
        _quietly(self._admit_agent)

    def _connect(self, timeout: float | None) -> Any:
        link = self._socket(self._family)
        try:
            link.settimeout(timeout)
            link.connect(self._address)
        except OSError:
            link.close()
            raise
        return link

    def _serve(self) -> None:
        # A bare descriptor, so that no socket object is left to warn or to close it at exit.
        descriptor = self._connect(None).detach()
        inode = os.fstat(descriptor).st_ino
        # A job may close every descriptor and reuse the numbers: touch ours only while it is ours.
        while os.fstat(descriptor).st_ino == inode:
            question = os.read(descriptor, 1)
            if not question:
                return
            answer = _encode(self._answer(stuck=question == b"s"))
            if os.fstat(descriptor).st_ino == inode:
                link = self._socket(self._family, fileno=descriptor)
                try:
                    link.sendall(answer, _MSG_NOSIGNAL)
                finally:
                    link.detach()

    def _on_exception(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        _quietly(self._report, error)
        self._next_hook(kind, error, trace)

    def _report(self, error: BaseException) -> None:
        link = self._connect(0.2)
        try:
            link.sendall(_encode({"uncaught": _describe(error)}), _MSG_NOSIGNAL)
        finally:
            link.close()

    def _answer(self, stuck: bool) -> dict[str, Any]:
        answer = {"identity": _quietly(_identity), "stuck": stuck}
        if stuck:
            answer["handling"] = _quietly(self._exception_in_hand)
            answer["records"] = _quietly(_flight_records)
        return answer

    def _exception_in_hand(self) -> dict[str, Any] | None:
        error: Any = sys._current_exceptions().get(self._main_thread)
        error = error[1] if isinstance(error, tuple) else error
        return _describe(error) if error is not None else None


def _encode(message: dict[str, Any]) -> bytes:
    import json

    return json.dumps(message).encode() + b"\n"


def _describe(error: BaseException) -> dict[str, Any]:
    frames, trace = [], error.__traceback__
    while trace is not None:
        code = trace.tb_frame.f_code
        frames.append([code.co_filename, trace.tb_lineno or 0, code.co_name])
        trace = trace.tb_next
    return {
        "type": type(error).__name__,
        "text": (_quietly(str, error) or "")[:2000],
        "frames": frames[::-1][:200],
    }


def _identity() -> dict[str, Any] | None:
    """Look only at what the job has imported itself."""
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    if c10d is None or not c10d.is_initialized():
        return None
    return {"rank": c10d.get_rank(), "world_size": c10d.get_world_size()}


def _flight_records() -> list[dict[str, Any]]:
    """For each process group, its oldest unfinished collective and its last one."""
    import json

    bindings = sys.modules["torch._C"]._distributed_c10d
    kept: dict[tuple[str, bool], dict[str, Any]] = {}
    for name in _RECORDERS:
        text = _quietly(getattr(bindings, name, bytes))
        for entry in json.loads(text).get("entries", ()) if text else ():
            if not entry.get("is_p2p"):
                group = str(entry["process_group"][0])
                kept[group, False] = entry
                if not entry.get("retired") and entry.get("state") != "completed":
                    kept.setdefault((group, True), entry)
    return [{field: entry.get(field) for field in _RECORD_FIELDS} for entry in kept.values()]


def _run_next_sitecustomize() -> None:
    """Run the sitecustomize that this one hides, if there is one."""
    from importlib.machinery import PathFinder

    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    spec = PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        from importlib.util import module_from_spec

        sys.modules["hangwatch_probe"] = sys.modules["sitecustomize"]
        module = sys.modules["sitecustomize"] = module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    try:
        _run_next_sitecustomize()
    finally:
        _quietly(lambda: _Probe(os.environ["HANGWATCH_PROBE"]).install())
