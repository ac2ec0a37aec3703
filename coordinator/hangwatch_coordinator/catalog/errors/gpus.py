"""The rows for errors of GPUs: broken hardware first, then memory, drivers and kernels."""

from hangwatch_coordinator.catalog.errors.rows import (
    AFTER_NAN,
    BAD_MACHINE,
    BAD_SETUP,
    BUG,
    BUG_THAT_MAY_PASS,
    NCCL_WARNING,
    SETUP_THAT_MAY_PASS,
    UNKNOWN,
    row,
)
from hangwatch_coordinator.catalog.xids import FATAL_XIDS
from hangwatch_coordinator.model.errors import Circumstance

_REPORT_NODE = (
    "The node's administrator should reset the GPU or reboot, and run "
    "`dcgmi diag -r 3` before it takes jobs again."
)
_TRUE_LINE = "GPUs report errors late: CUDA_LAUNCH_BLOCKING=1 gives the true line."
_LOOK_FOR_XID = (
    "Run `sudo dmesg -T | grep -i xid` on that node, and pass the output to `hangwatch analyze` "
    "with the log."
)

XIDS = {
    code: row(
        rf"NVRM: Xid \([^)]*\): {code}\b",
        BAD_MACHINE,
        f"NVIDIA's driver reported Xid {code} for a GPU: {meaning}.",
        _REPORT_NODE,
        triggers=("NVRM: ",),
    )
    for code, meaning in FATAL_XIDS.items()
}

LOST_GPU = row(
    r"fallen off the bus|GPU is lost|GpuIsLost|GPU requires res(?:et|tart)"
    r"|Unable to determine the device handle for (?:GPU|gpu)|cannot allocate unhealthy devices",
    BAD_MACHINE,
    "The node has lost one of its GPUs. Power, heat or the PCIe slot are the usual reasons.",
    _REPORT_NODE,
    triggers=("fallen off the bus", "the device handle for"),
)

_HARDWARE = (
    *XIDS.values(),
    row(
        r"NVRM: Xid \([^)]*\): (?:94\b|154\b.* to .*(?:Reset|Reboot)|1(?:4[4-9]|50)\b.* Fatal)"
        r"|caused by previous Xid (?:48|74|79|9[45]|1(?:4[4-9]|50))\b|RmInitAdapter failed",
        BAD_MACHINE,
        "NVIDIA's driver reported a fault of a GPU that ends the jobs on it.",
        _REPORT_NODE,
        triggers=("NVRM: ",),
    ),
    row(
        r"[Uu]ncorrectable ECC error|ECC_UNCORRECTABLE|ECCUncorrectable|ECCNotCorrectable",
        BAD_MACHINE,
        "The GPU's memory is faulty: it had an error that ECC could not correct.",
        _REPORT_NODE,
        triggers=("uncorrectable ECC",),
    ),
    row(
        r"uncorrectable NVLink error|NVLINK_UNCORRECTABLE|NvlinkUncorrectable"
        r"|SXid \([^)]*\): \d+, Fatal",
        BAD_MACHINE,
        "An NVLink between the node's GPUs failed.",
        _REPORT_NODE,
        triggers=("uncorrectable NVLink", "SXid ("),
    ),
    LOST_GPU,
    row(
        r"HW Exception by GPU node-\d+|amdgpu.*(?:GPU reset begin|ring \S+ timeout(?!, but soft))",
        BAD_MACHINE,
        "An AMD GPU hung, and its driver had to reset it.",
        "If it happens on other nodes too, a kernel of the job hangs the GPU: "
        "try another release of ROCm.",
        triggers=(" by GPU node-", "amdgpu"),
    ),
    row(
        r"system not yet initialized|SYSTEM_NOT_READY|SystemNotReady",
        BAD_MACHINE,
        "The node's NVSwitch fabric is not up, so CUDA cannot start on it.",
        "The node's administrator should start nvidia-fabricmanager, in "
        "the same version as the driver.",
        triggers=NCCL_WARNING,
    ),
    row(
        r"Driver/library version mismatch|LibRmVersionMismatch",
        BAD_MACHINE,
        "The node's NVIDIA driver was upgraded, and its kernel still runs the old one.",
        "Reboot that node, or retry without it.",
        triggers=("library version mismatch",),
    ),
    row(
        r"Invalid access of peer GPU memory over nvlink or a hardware error",
        UNKNOWN,
        "Either a GPU or an NVLink failed, or a kernel read the memory of a peer that had gone.",
        _LOOK_FOR_XID,
    ),
)

_OUT_OF_MEMORY = (
    r"(?:CUDA|HIP|XPU|NPU|MPS backend) out of memory|^(?:torch\.(?:cuda\.)?)?OutOfMemoryError$"
    r"|Tried to allocate [\d.]+ [KMG]iB\W+GPU|OutOfMemoryError: Allocation on device"
)
_MEMORY = (
    row(
        _OUT_OF_MEMORY,
        SETUP_THAT_MAY_PASS,
        "The GPU ran out of memory, and other processes held much of it.",
        "See with `nvidia-smi` who else uses that GPU: another job, what is left of an earlier "
        "one, or ranks that all load onto GPU 0.",
        only_if=Circumstance.GPU_HELD_BY_OTHERS,
    ),
    row(
        r"No available memory for the cache blocks|larger than the available KV cache memory"
        r"|tokens that can be stored in KV cache|try to increase --mem-fraction-static",
        BAD_SETUP,
        "The model leaves too little of the GPU's memory for the KV cache.",
        "Shorten the longest sequence, give the server a larger share of the GPU's memory, or use "
        "more GPUs.",
    ),
    row(
        _OUT_OF_MEMORY,
        BAD_SETUP,
        "The job needs more memory than the GPU has.",
        "Make the batch, the sequences or the model smaller, or use activation checkpointing or "
        "sharding. If much is reserved but unallocated, set "
        "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
        triggers=(" out of memory",),
    ),
    row(
        r"(?i:(?:CUDA|HIP) (?:runtime )?(?:error|failure)\b.{0,40}out of memory)"
        r"|CU(?:BLAS|DNN)_STATUS_ALLOC_FAILED|Failed to CUDA [cm]alloc|CUDA_ERROR_OUT_OF_MEMORY"
        r"|cudaErrorMemoryAllocation|hipErrorOutOfMemory|HSA_STATUS_ERROR_OUT_OF_RESOURCES"
        r"|(?:driver error|\[CUDA\]|2, Mess+age|Error 2|RESOURCE_EXHAUSTED): [Oo]ut of memory",
        SETUP_THAT_MAY_PASS,
        "The GPU had no memory left for CUDA or one of its libraries. The job fills it, or "
        "another process does.",
        "See with `nvidia-smi` who else uses that GPU. If nobody does, make the batch smaller.",
        triggers=NCCL_WARNING,
    ),
)

_DEVICES = (
    row(
        r"Duplicate GPU detected(?: ?: rank (?P<rank>\d{1,5}) and rank (?P<other>\d{1,5}))?"
        r"|Multiple Ranks are using the same GPU",
        BAD_SETUP,
        "Two ranks use the same GPU, which NCCL does not allow.",
        "Call `torch.cuda.set_device(LOCAL_RANK)` before the first collective, and start no more "
        "ranks on a node than it has GPUs.",
        triggers=("Duplicate GPU", "Multiple Ranks are"),
    ),
    row(
        r"(?<!Error 101: )invalid device ordinal|device >= 0 && device < num_gpus"
        r"|Invalid device id|ErrorInvalidDevice\b|But your machine only has: \[\d",
        BAD_SETUP,
        "A rank asked for a GPU that it cannot see.",
        "Start no more ranks on a node than CUDA_VISIBLE_DEVICES lists, and choose the GPU by "
        "LOCAL_RANK, not by RANK.",
        triggers=NCCL_WARNING,
    ),
    row(
        r"no kernel image is available|driver version is insufficient|NVIDIA driver on your system "
        r"is too old|unsupported toolchain|HIP error: invalid device function"
        r"|hipErrorNoBinaryForGpu|only supports Ampere GPUs"
        r"|out of resource: shared memory|not compiled with CUDA enabled"
        r"|Cannot read \S+TensileLibrary"
        r"|no kernel found to launch|Unsupported gpu architecture|value for --gpu-architecture"
        r"|Error: .*(?:[Nn]ot compiled with (?:GPU|CUDA) support|Device does not support bfloat16"
        r"|with compute capability of at least)"
        r"|device kernel image is invalid|_STATUS_(?:ARCH|\w*VERSION)_MISMATCH",
        BAD_SETUP,
        "torch or one of its extensions was not built for this GPU or this driver.",
        "Install builds that match what `nvidia-smi` or `rocminfo` shows, or upgrade the driver.",
        triggers=NCCL_WARNING,
    ),
    row(
        r"invalid device function",
        UNKNOWN,
        "CUDA did not find a kernel. If the job had made no step, it was not built for this GPU. "
        "Later on, that points to a fault of the GPU or its driver.",
        f"Rebuild extensions with this GPU in TORCH_CUDA_ARCH_LIST. {_LOOK_FOR_XID}",
        triggers=NCCL_WARNING,
    ),
    row(
        r"forward compatibility was attempted|unsupported display driver / cuda driver",
        SETUP_THAT_MAY_PASS,
        "The CUDA driver library is not of the version that the node's kernel runs. A container "
        "brought its own, or the driver was upgraded without a reboot.",
        "Take `cuda/compat` out of LD_LIBRARY_PATH. If `nvidia-smi` fails too, reboot that node.",
        triggers=NCCL_WARNING,
    ),
    row(
        r"busy or unavailable",
        SETUP_THAT_MAY_PASS,
        "The GPU did not admit the process. It is in exclusive mode and taken, or it needs a "
        "reset.",
        "See with `nvidia-smi` who holds it and in which compute mode. If nobody does, retry "
        "without that node.",
        triggers=NCCL_WARNING,
    ),
    row(
        r"No (?:CUDA|HIP) GPUs are available|no (?:CUDA|ROCm)-capable device|Found no NVIDIA driver"
        r"|ErrorNoDevice|no GPUs found|CUDA driver initialization failed"
        r"|Failed to initialize NVML|communicate with the NVIDIA driver|(?i:driver not loaded)"
        r"|could not select device driver|torch\.cuda\.is_available\(\) is False"
        r"|No supported gpu backend found|Error 101: invalid device ordinal"
        r"|But your machine only has: \[\]|nvmlInit\w*\(\) failed",
        SETUP_THAT_MAY_PASS,
        "The process sees no GPU. The job was given none, or the node's driver is down.",
        "Ask for GPUs (`--gres=gpu:N`, `--gpus all`), and check CUDA_VISIBLE_DEVICES. If "
        "`nvidia-smi` fails on the node itself, retry without it.",
    ),
    row(
        r"number of required GPUs exceeds|is less than total desired GPUs",
        SETUP_THAT_MAY_PASS,
        "Ray's cluster has fewer free GPUs than the job asks for.",
        "See with `ray status` whether all nodes have joined, and whether another job holds GPUs.",
    ),
    row(
        r"peer access is not supported|Failed to bind NVLink SHARP|nvls\.cc.*Cuda failure",
        SETUP_THAT_MAY_PASS,
        "NCCL tried a direct path between GPUs that this node does not offer.",
        "Set NCCL_NVLS_ENABLE=0, or else NCCL_P2P_DISABLE=1, and tell the node's administrator.",
        triggers=NCCL_WARNING,
    ),
)

ASSERT_ON_VALUES = row(
    r"\] Assertion `(?:probability tensor contains|input_val >= |!\S*isnan|invalid multinomial"
    r"|val >= zero|\S*isfinite|0 <= p\d? |[^`]*<= (?:1|1\.0*|one)`)",
    BUG_THAT_MAY_PASS,
    "A check in a GPU kernel found a probability that is out of range, most often a NaN.",
    AFTER_NAN,
    triggers=("] Assertion",),
)
DEVICE_ASSERT = row(
    r"device-side assert|block: \[\d+,\d+,\d+\], thread: \[\d+,\d+,\d+\] Assertion",
    BUG,
    "A check in a GPU kernel failed, most often for an index out of range: a token beyond the "
    "embedding, or a label beyond the classes. The GPU is fine.",
    f"Check the largest and smallest index against the tensor's size. {_TRUE_LINE}",
    triggers=("] Assertion", "device-side assert t"),
)
ILLEGAL_ACCESS = row(
    r"illegal memory access|misaligned address|IllegalAddress|ILLEGAL_ADDRESS",
    BUG,
    "A GPU kernel used memory that is not its own. That is usually a bug in a kernel, or in the "
    "indexes and shapes that it was given.",
    f"{_TRUE_LINE} If it always happens on the same GPU, suspect that GPU: look for an Xid in "
    "`dmesg`.",
    triggers=("illegal memory access",),
)

_KERNELS = (
    ASSERT_ON_VALUES,
    DEVICE_ASSERT,
    ILLEGAL_ACCESS,
    row(
        r"NVRM: Xid \([^)]*\): (?:13|31|43)\b",
        BUG_THAT_MAY_PASS,
        "NVIDIA's driver stopped a GPU kernel for a bad address or instruction. That is usually a "
        "bug in the kernel, and seldom the GPU.",
        "Find it with CUDA_LAUNCH_BLOCKING=1 or `compute-sanitizer`. If different programs fail on "
        "this one GPU, test it with `dcgmi diag -r 3`.",
        triggers=("NVRM: ",),
    ),
    row(
        r"Memory access fault by GPU node|HSA_STATUS_ERROR_(?:EXCEPTION|MEMORY_|ILLEGAL_)",
        BUG_THAT_MAY_PASS,
        "A kernel on an AMD GPU used memory that is not its own, or failed a check.",
        "Find the kernel with AMD_SERIALIZE_KERNEL=3, and try another release of ROCm.",
        triggers=(" by GPU node-", "HSA_STATUS_ERROR"),
    ),
    row(
        r"operation not permitted when stream is capturing",
        BUG_THAT_MAY_PASS,
        "A call that waits for the GPU was made while a CUDA graph was being captured.",
        "Keep `.item()`, prints and copies to the host out of the capture, or switch graphs off.",
    ),
    row(
        r"invalid configuration argument|too many resources requested for launch",
        BUG,
        "A GPU kernel was started with a size that it cannot take, such as an empty or huge "
        "tensor.",
        f"Check the shapes at that line. {_TRUE_LINE}",
    ),
    row(
        r"unspecified launch failure|ErrorLaunchFailure|launch timed out"
        r"|runtime error \(\d+\) : unknown error|illegal instruction was|CUDA unknown error"
        r"|(?:CUDA|HIP) error: unknown error|CU(?:BLAS|DNN)_STATUS_(?:EXECUTION_FAILED|INTERNAL)",
        UNKNOWN,
        "Work on the GPU failed. A faulty GPU and a bug in a kernel both give this error.",
        f"{_LOOK_FOR_XID} If it has none, run with CUDA_LAUNCH_BLOCKING=1 to find the line.",
        triggers=NCCL_WARNING,
    ),
    row(
        r"CU(?:BLAS|DNN)_STATUS_NOT_INITIALIZED|[Uu]nable to find (?:a valid cuDNN|an engine)",
        UNKNOWN,
        "A CUDA library could not start its work. The GPU is full, the library does not match "
        "torch, or an earlier kernel had failed.",
        "Try a smaller batch, and take other CUDA installations out of LD_LIBRARY_PATH. "
        + _TRUE_LINE,
    ),
    row(
        r"(?:CUDA|HIP) error: initialization error",
        BUG_THAT_MAY_PASS,
        "CUDA was used in a forked process, usually a DataLoader's worker that frees a GPU tensor.",
        "Keep GPU tensors out of the dataset, and pass `persistent_workers=True` or "
        "`multiprocessing_context='spawn'`.",
    ),
    row(
        r"(?:CUDA|HIP|cuDNN|CUDA driver) error: |Triton Error \[|cu(?:da|blas) runtime error",
        advice=f"{_TRUE_LINE} {_LOOK_FOR_XID}",
    ),
)

SYMPTOMS = (*_HARDWARE, *_DEVICES, *_KERNELS)
"""The errors that a broken GPU can cause."""
ROWS = (*_HARDWARE, *_MEMORY, *_DEVICES, *_KERNELS)
