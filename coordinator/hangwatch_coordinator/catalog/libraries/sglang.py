"""SGLang. Its functions move between files from release to release, so mostly their names count."""

from hangwatch_coordinator.catalog.library import FURTHER_OUT, Library, Mark

_EVENT_LOOP = (
    r"^(?:(?:sglang/.*|scheduler\w*\.py):event_loop_|.*:event_loop_(?:normal|overlap))\w*$"
)
_HAS_A_REQUEST = r":(?:run_batch|\w*process_batch_result|process_input_requests)$"
_IN_A_CALL = r"distributed_c10d\.py:|_pyobj$"
_AWAITS_A_REQUEST = r":(?:recv_requests|\w*(?:sleep|idle)\w*)$"

SGLANG = Library(
    marks={
        Mark.WORKER: _EVENT_LOOP,
        Mark.IDLE: rf"\A(?!{FURTHER_OUT}(?:{_HAS_A_REQUEST}|{_IN_A_CALL}))"
        rf"(?:{FURTHER_OUT}{_AWAITS_A_REQUEST}{FURTHER_OUT})?{_EVENT_LOOP}",
        Mark.POLLS_FOR_WORK: rf"\A(?!{FURTHER_OUT}{_HAS_A_REQUEST}){FURTHER_OUT}{_EVENT_LOOP}",
    },
)
