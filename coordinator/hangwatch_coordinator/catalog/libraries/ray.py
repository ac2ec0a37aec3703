"""Ray, with Ray Train."""

from hangwatch_coordinator.catalog.library import FURTHER_OUT, ON_EVERY_RANK, Library, Mark
from hangwatch_coordinator.model.advice import Advice
from hangwatch_coordinator.model.terms import Cause
from hangwatch_proto.frames.waits import RAY_TRAIN_BARRIER

_MAIN_LOOP = r"ray/_private/worker\.py:main_loop$"

RAY = Library(
    marks={
        Mark.POLLING_CALL: RAY_TRAIN_BARRIER,
        Mark.AWAITS_REMOTE_WORK: r"^ray/_private/worker\.py:(?:get|wait)$|^ray/data/",
        Mark.WORKER: "^" + _MAIN_LOOP,
        Mark.DISMISSED_WITH_CODE_1: "^" + _MAIN_LOOP,
        Mark.TASK: r"^ray/_private/function_manager\.py:actor_method_executor$"
        r"|^ray/util/tracing/tracing_helper\.py:_resume_span$"
        r"|^ray/train/v2/.*/thread_runner\.py:_run_target$|^ray/air/_internal/util\.py:run$",
        # The second is a compiled graph that waits for its input.
        Mark.IDLE: r"\A" + _MAIN_LOOP + r"|^ray/dag/compiled_dag_node\.py:_read$",
    },
    advice={
        Cause.DIVERGENT_CALL: (
            Advice(
                call=RAY_TRAIN_BARRIER + FURTHER_OUT + r":report$",
                likely="`ray.train.report` waits for every worker, and the others did not call it.",
                next=f"{ON_EVERY_RANK}, and pass `checkpoint=None` on those that have none.",
            ),
        )
    },
)
