"""torchmetrics."""

from hangwatch_coordinator.catalog.library import ON_EVERY_RANK, Library, Mark
from hangwatch_coordinator.model.advice import Advice
from hangwatch_coordinator.model.terms import Cause

_DIVERGENCE = (
    Advice(
        call=r"^torchmetrics/metric\.py:_sync_dist$",
        likely="A torchmetrics `compute()` gathers the metric's state from every rank, and the "
        "others did not call it.",
        next=f"{ON_EVERY_RANK}, or create the metric with `sync_on_compute=False`.",
    ),
)

TORCHMETRICS = Library(
    marks={Mark.OCCASIONAL: r"^torchmetrics/"},
    advice={Cause.DIVERGENT_CALL: _DIVERGENCE},
)
