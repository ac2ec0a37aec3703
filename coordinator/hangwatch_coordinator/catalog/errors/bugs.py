"""The rows for mistakes in the job's own logic. They stand last, as the most general."""

from hangwatch_coordinator.catalog.errors.peers import LOST_CONNECTION
from hangwatch_coordinator.catalog.errors.rows import (
    AFTER_NAN,
    BAD_SETUP,
    BUG,
    BUG_THAT_MAY_PASS,
    SETUP_THAT_MAY_PASS,
    TYPE,
    UNKNOWN,
    row,
)
from hangwatch_coordinator.model.errors import ErrorKind

_MISUSE_OF_TORCH = (
    r"^RuntimeError(?!.*(?i:\b(?:download|server|connect(?!ed)|corrupt|checksum|temporar|retry)))"
    r".*(?i:\b(?:shapes?|dimensions?|dtypes?|tensors?|state_dict|scalar type)\b)"
    r"|size mismatch|Input type \(|modified by an inplace operation|not implemented for '"
    r"|backward through the graph a second time|Given groups=\d+, weight|same device"
    r"|process group has not been initialized|Cannot re-initialize CUDA in forked"
    r"|has finished its bootstrapping phase|No backend type associated with device"
    r"|can be implicitly created only|default process group twice|Attempting to unscale FP16"
    r"|Weights only load failed|Can't pickle|storage that is not resizable|Invalid device string"
    r"|Kernel size can't be greater|context has already been set"
    r"|can't be cast to the desired|Output size is too small|index k out of range"
    r"|is being modified inplace|out of bounds for storage|has already been called on this"
    r"|training graph has changed|device type for generator|its parameters and buffers on"
    r"|device_ids and output_device|conditioned on metric \S+ which is not"
    r"|still have inflight params"
    r"|generator raised StopIteration|No rendezvous handler for"
    r"|Could not run '\w+::|appears not to match \w+ of the same param"
    r"|can't create new processes if CUDA is already initialized"
    r"|ZeRORuntimeException|the number of (?:tasks per node|nodes) configured in SLURM"
)
_PYTHONS_WORDS = (
    r"object has no attribute '|object is not (?:callable|subscriptable|iterable)"
    r"|(?:list|tuple) index out of range|got an unexpected keyword argument|name '\w+' is not def"
    r"|required positional argument|maximum recursion depth exceeded|values to unpack"
    r"|truth value of an? \w+"
)
"""These tell a bug even where a logger or a wrapper has dropped the exception's type."""
_BUG_TYPES = (
    "Type|Name|Attribute|Key|Index|UnboundLocal|ZeroDivision|NotImplemented|Syntax|Indentation|Tab"
    "|Recursion|Pickling|Config(?:Attribute|Key)|Checkpoint"
    "|Einops|Axis|Template|Undefined|Compilation|TorchRuntime|Argument|DuplicateFlag"
)
_CHECK = rf"{TYPE}(?:Value|Assertion)Error"
_SURROUNDINGS = r"GPUs?|CUDA|NCCL|memory|files?|path|directory|exists?|available"
_OUTSIDE = (
    rf"{_SURROUNDINGS}|connect\w*|download\w*|server|service|socket|port|hosts?|nodes?|disk|bytes"
    r"|https?|url|requests?|responses?|retr[yi]\w*|again|temporar\w+|transient|corrupt\w*|checksum"
    r"|truncated|incomplete|busy|lock\w*|died|dead|alive|killed|internal|protocol"
    r"|preempt\w*|requeue\w*|signal|SIG(?:TERM|USR\d)|child process|fetch\w*|s3|bucket|rate limit"
    r"|expired|end of (?:data|stream)|diverge\w*|spikes?|actors?|closed|stale|race"
    r"|(?:got|status|code)\W+(?:408|429|50[0-4])|loss(?:es)? (?:is|was|are|became|went)"
)
"""The words which show that something outside the job, or chance, may have caused an error."""
_CHOICES = (
    r"model|arch\w*|backend|optimizer|scheduler|layer|module|activation|option|mode|name|d?type"
    r"|shape|dim\w*|config\w*|method|task|dataset|parameter|setting"
)
"""What a script chooses. Anything else that is unknown or invalid may have come from its data."""
_BROKEN_RULE = (
    r"expected|must|should|requires?|mismatch|not (?:support|match|need|allow|compatible)\w*"
    r"|only supports?|cannot be (?:used|called)|can only|unsupported"
    rf"|(?:unknown|invalid) (?:{_CHOICES})|not (?:a )?(?:valid|implemented|recognized)"
)
"""The words in which a library says that it was called wrongly."""
_OF_THE_CALL = (
    rf"\b(?:{_BROKEN_RULE}|(?:{_CHOICES}|argument|tokenizer|device)s?|specif\w+|please|you)\b"
    r"|`|\s--\w"
)
"""These show that a ValueError is about how the script calls something. Any other may be about a
sample, a model's output or a file that is half written, which the next attempt need not meet."""

NOT_FINITE = row(
    r"(?i)\bnans?\b|\binfs?\b(?! checks)|\binfinity\b|non-?finite|(?:not|be) finite"
    r"|loss scale already at minimum|minimum loss scale reached|^FloatingPointError"
    r"|invalid numeric entries|but found invalid values|invalid multinomial distribution"
    r"|input should be between 0 and 1|math (?:range|domain) error|LinAlgError"
    r"|assert .*is_?(?:nan|inf|finite)"
    r"|probabilities (?:do not sum|are not non-negative)|(?:loss|gradient)\w* (?:has )?explo",
    BUG_THAT_MAY_PASS,
    "A value of the training is no longer a finite number.",
    AFTER_NAN,
)

ROWS = (
    row(
        r"Expected to have finished reduction in the prior iteration"
        r"|parameters that were not used in producing the loss",
        BUG,
        "Some parameters got no gradient in a step, and DDP waits for all of them.",
        "Use those parameters in every step, or freeze them; TORCH_DISTRIBUTED_DEBUG=DETAIL names "
        "them. Or pass `find_unused_parameters=True`.",
    ),
    row(
        r"Expected to mark a variable ready only once",
        BUG,
        "A parameter got its gradient twice in one step, as it does under reentrant checkpointing.",
        "Pass `use_reentrant=False` to the checkpointing, or `static_graph=True` to DDP.",
    ),
    row(
        r"DDP expects same model across all ranks",
        BUG_THAT_MAY_PASS,
        "The ranks built different models, or one of them was in another call at that moment.",
        "Build the same parameters on every rank before wrapping the model.",
    ),
    row(
        r"INTERNAL ASSERT FAILED|to be true, but got false",
        UNKNOWN,
        "A check inside torch failed. It may be a bug of torch's, or follow from a full or faulty "
        "GPU.",
        "Search torch's issues for that line, and try a newer release.",
    ),
    row(
        rf"{TYPE}(?:(?:{_BUG_TYPES})Error|MisconfigurationException|StopIteration|Unsupported)\b"
        rf"|RayTaskError\((?:{_BUG_TYPES})Error\)",
        BUG,
    ),
    row(
        LOST_CONNECTION,
        advice="Find what was at the other end, such as a worker or a server, and read its log.",
        kind=ErrorKind.OTHER_LOST_CONNECTION,
    ),
    row(
        r"(?i)time.?out|timed out",
        advice="Find what that line waits for, and why it was late.",
        kind=ErrorKind.OTHER_TIMEOUT,
    ),
    NOT_FINITE,
    row(
        r"disagreement between rank\d|Forward order differs across ranks",
        BUG_THAT_MAY_PASS,
        "The ranks ran different parts of a sharded model, or ran them in another order.",
        "Make every rank run the same modules in each step, whatever its batch holds.",
    ),
    # The values in a tensor differ from run to run, and a check whose line is lost may be of one.
    row(r"^AssertionError(?:$|: assert .*(?:allclose|\.a(?:ll|ny)\())", BUG_THAT_MAY_PASS),
    row(_MISUSE_OF_TORCH, BUG),
    # A check of the job's own may be about anything outside it.
    row(
        rf"{_CHECK}.*(?i:\b(?:support.*(?:GPU|bf16|CUDA)|install\w*|versions?|upgrade)\b)",
        BAD_SETUP,
    ),
    row(rf"{_CHECK}.*(?i:\b(?:{_SURROUNDINGS})\b)", SETUP_THAT_MAY_PASS),
    row(rf"{TYPE}(?:(?:Value|Assertion|Runtime)Error|Exception:).*(?i:\b(?:{_OUTSIDE})\b)"),
    row(rf"{TYPE}(?:ValueError:.*(?i:{_OF_THE_CALL})|AssertionError\b)|{_PYTHONS_WORDS}", BUG),
    row(rf"{TYPE}(?:RuntimeError|Exception):.*(?i:\b(?:{_BROKEN_RULE})\b)", BUG),
    row(
        rf"{TYPE}(?:(?:Is|Not)ADirectory|JSONDecode|UnicodeDecode|Validation|Overflow)Error"
        rf"|{TYPE}ValueError:"
        r"|ArrowInvalid|cv2\.error|changed size during iteration|to type \S+ without overflow",
        BUG_THAT_MAY_PASS,
    ),
)
