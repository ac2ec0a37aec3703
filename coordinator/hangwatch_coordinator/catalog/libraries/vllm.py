"""vLLM."""

from hangwatch_coordinator.catalog.library import FURTHER_OUT, Library, Mark
from hangwatch_proto.frames.waits import VLLM_COMMUNICATOR

_DEQUEUE = r":(?:dequeue|spin_until_readable)\n.*:worker_busy_loop$"
_ENGINE_LOOP = r"\bcore\.py:(?:run_busy_loop|_process_input_queue)$"
_HAS_A_REQUEST = r":(?:_handle_client_request|get_response)$"

VLLM = Library(
    marks={
        # Its own communicators spin. They fall back on torch's, which do not.
        Mark.POLLING_CALL: rf"\A(?!{FURTHER_OUT}distributed_c10d){FURTHER_OUT}{VLLM_COMMUNICATOR}",
        Mark.WORKER: rf":worker_busy_loop$|{_ENGINE_LOOP}",
        Mark.IDLE: rf"{_DEQUEUE}"
        rf"|\A(?!{FURTHER_OUT}{_HAS_A_REQUEST}){FURTHER_OUT}:_process_input_queue$",
        Mark.AWAITS_WORKERS: r":get_response$",
        Mark.POLLS_FOR_WORK: _DEQUEUE,
    },
)
