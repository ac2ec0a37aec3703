"""Loads hangwatch's probe. `hangwatch run` and `hangwatch env` put this folder on PYTHONPATH.

Every Python that the job starts runs this file, so its syntax must suit 2.7 too.
"""

import os
import sys


def _is_main_interpreter():  # type: () -> bool
    """A subinterpreter runs this file too. Only the main one may try to set a signal's handler."""
    signals = __import__("_signal")
    try:
        signals.signal(signals.SIGKILL, signals.SIG_DFL)
    except OSError:  # Python has allowed it, and the kernel never does.
        return True
    except ValueError:
        pass
    return False


if __name__ == "sitecustomize":
    # Left in `sys.modules`, these would hide a module of the job's that has the same name.
    _borrowed = {"fcntl", "resource", "select"} - set(sys.modules)
    try:
        _probe = __import__("hangwatch_probe") if _is_main_interpreter() else None
    except Exception:  # Older than 3.7, or built without a module that the probe needs.
        _probe = None
    for _name in _borrowed:
        sys.modules.pop(_name, None)
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    _this = sys.modules.pop(__name__)  # Python 2 wipes a module that nothing refers to.
    try:
        # The one that this file hides. If there is none, `site` expects the ImportError.
        __import__("sitecustomize")
    finally:
        if _probe:
            _probe.install()
