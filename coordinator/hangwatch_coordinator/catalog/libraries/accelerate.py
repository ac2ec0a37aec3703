"""Hugging Face's Accelerate."""

from hangwatch_coordinator.catalog.library import ON_EVERY_RANK, Library, Mark
from hangwatch_coordinator.model.advice import Advice, Fact
from hangwatch_coordinator.model.terms import Cause

_DIVERGENCE = (
    Advice(
        call=r"^accelerate/accelerator\.py:(?:save_state|get_state_dict)$",
        likely="Saving gathers sharded state from every process, and the others did not call it.",
        next=f"{ON_EVERY_RANK}: the library itself picks the processes that write.",
    ),
    Advice(
        call=r"^accelerate/accelerator\.py:(?:gather|gather_for_metrics|reduce|pad_across_processes)$",
        likely="`accelerator.gather` and its relatives need every process, even if only the main "
        "one wants the result.",
        next=f"{ON_EVERY_RANK}, and keep only the use of its result under `is_main_process`.",
    ),
    Advice(
        call=r"^accelerate/.*:wait_for_everyone$",
        facts=(Fact.GUARDED,),
        likely="`wait_for_everyone` is a barrier, and the other processes did not call it.",
        next="Move {place} out of the condition, to just before or after that block.",
    ),
)

ACCELERATE = Library(
    marks={
        Mark.OCCASIONAL: r"^accelerate/.*:(?:save_state|save_model|gather_for_metrics)$",
        Mark.LAUNCHER: r"^accelerate/commands/launch\.py:",
    },
    advice={Cause.DIVERGENT_CALL: _DIVERGENCE},
)
