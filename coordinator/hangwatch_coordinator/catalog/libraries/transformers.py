"""Hugging Face's Transformers, with its Trainer."""

from hangwatch_coordinator.catalog.library import ON_EVERY_RANK, Library, Mark
from hangwatch_coordinator.model.advice import Advice
from hangwatch_coordinator.model.terms import Cause

_DIVERGENCE = (
    Advice(
        call=r"^transformers/trainer\.py:(?:evaluate|predict)$",
        likely="`Trainer.evaluate` and `predict` gather results from every process, and the "
        "others did not call it.",
        next=f"{ON_EVERY_RANK}. In a callback, set `control.should_evaluate = True` on all of "
        "them.",
    ),
    Advice(
        call=r"^transformers/trainer\.py:save_model$",
        likely="Saving gathers sharded state from every process, and the others did not call it.",
        next=f"{ON_EVERY_RANK}: the library itself picks the processes that write.",
    ),
)

TRANSFORMERS = Library(
    marks={Mark.OCCASIONAL: r"^transformers/.*:save_model$"},
    advice={Cause.DIVERGENT_CALL: _DIVERGENCE},
)
