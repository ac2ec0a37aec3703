"""Has each rank of a scenario save its Flight Recorder once it hangs, as NCCL's watchdog would.

The scenarios' short sleeps only pace them for a live watcher, and are cut to a fifth.
"""

import os
import sys
import threading
import time
from pathlib import Path

_STILL_S = 1.5
_SCRATCH = Path(os.environ["GAUNTLET_DIR"])
_sleep = time.sleep


def save_when_hung():
    while not (_SCRATCH / "fault").exists():
        _sleep(0.1)
    dist = sys.modules.get("torch.distributed")
    if dist is None or not dist.is_initialized():
        return
    bindings = vars(sys.modules["torch._C"]._distributed_c10d)
    last = None
    while last != (last := bindings["_dump_fr_trace_json"](False, False)):
        _sleep(_STILL_S)
    for folder, suffix in (("json", "_json"), ("pickle", "")):
        part = _SCRATCH / f"part{dist.get_rank()}"
        part.write_bytes(bindings["_dump_fr_trace" + suffix]())
        part.rename(_SCRATCH / folder / f"comm_lib_trace_rank_{dist.get_rank()}")


time.sleep = lambda seconds: _sleep(seconds / 5 if seconds <= 0.05 else seconds)
threading.Thread(target=save_when_hung, daemon=True).start()
