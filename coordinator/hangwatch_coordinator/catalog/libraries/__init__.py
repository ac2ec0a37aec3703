"""One module for each library. tests/data/stacks holds stacks of the real ones."""

from hangwatch_coordinator.catalog.libraries.accelerate import ACCELERATE
from hangwatch_coordinator.catalog.libraries.deepspeed import DEEPSPEED
from hangwatch_coordinator.catalog.libraries.lightning import LIGHTNING
from hangwatch_coordinator.catalog.libraries.minor import MINOR
from hangwatch_coordinator.catalog.libraries.python import PYTHON
from hangwatch_coordinator.catalog.libraries.ray import RAY
from hangwatch_coordinator.catalog.libraries.sglang import SGLANG
from hangwatch_coordinator.catalog.libraries.torch import TORCH
from hangwatch_coordinator.catalog.libraries.torchmetrics import TORCHMETRICS
from hangwatch_coordinator.catalog.libraries.transformers import TRANSFORMERS
from hangwatch_coordinator.catalog.libraries.vllm import VLLM

LIBRARIES = (
    RAY, VLLM, SGLANG, LIGHTNING, TRANSFORMERS, ACCELERATE, DEEPSPEED, TORCHMETRICS, TORCH, PYTHON,
    MINOR,
)  # fmt: skip
"""One that wraps another comes before it, so the advice names the call that the user wrote."""
