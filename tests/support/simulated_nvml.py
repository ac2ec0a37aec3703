"""Builds the NVML of the fake GPU, which the real pynvml then loads, and dictates its readings."""

import subprocess
from pathlib import Path

_SOURCE = Path(__file__).parents[1] / "fakecuda/nvml.cpp"

# An A100 with a limit of 400 W.
IDLE = {"utilization": (0, 0), "watts": 68}
COMPUTING = {"utilization": (98, 45), "watts": 330}
SPINNING = {"utilization": (100, 0), "watts": 86}
LOST = {"error": 15}


def build(folder):
    compiler = ["c++", "-std=c++17", "-shared", "-fPIC", "-Wall"]
    subprocess.run([*compiler, "-o", folder / "libnvidia-ml.so.1", _SOURCE], check=True)
    return folder


def _line(key, numbers):
    words = ["none"] if numbers is None else [str(int(number)) for number in numbers]
    return f"{key} {' '.join(words)}\n"


class SimulatedNvml:
    """Give `environment` to a process, then change what it reads with `set`."""

    def __init__(self, library_folder, file, count=1):
        self.environment = {
            "LD_LIBRARY_PATH": str(library_folder),
            "FAKECUDA_NODE": str(file.parent),
            "FAKECUDA_GPUS": str(count),
            "FAKECUDA_READINGS": str(file),
        }
        self._file, self._lines = file, {}
        self.set(None, xids=())
        for gpu in range(count):
            memory = (1 << 30, 40 << 30)
            self.set(gpu, limit_watts=400, memory=memory, processes=(), **IDLE)

    def set(self, gpu, **readings):
        """A reading of None becomes unsupported. `error`, `hang`, `crash` and `babble` are faults.

        With no GPU, they strike nvmlInit, and `hang` the wait for events too.
        """
        prefix = "" if gpu is None else f"{gpu}."
        for name, value in readings.items():
            self._lines[prefix + name] = (value,) if isinstance(value, int) else value
        draft = self._file.with_suffix(".draft")
        draft.write_text("".join(_line(*each) for each in self._lines.items()))
        draft.replace(self._file)

    def raise_xid(self, gpu, code):
        self.set(None, xids=(*self._lines["xids"], gpu, code))
