"""Libraries of which a line or two is all that we need to know."""

from hangwatch_coordinator.catalog.library import Library, Mark

MINOR = Library(
    marks={
        Mark.POOL_PROCESS: r"^multiprocess/pool\.py:worker$",
        Mark.PIPELINE: r"pipeline_parallel/|^megatron/schedules\.py",
        Mark.HELPER_PROCESS: r"^wandb/(?:__main__\.py|sdk/service/)|^tensorboard/|^hangwatch\w*/",
    }
)
