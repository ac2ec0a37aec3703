"""The rows for the connections between ranks: InfiniBand, and the sockets of NCCL and gloo."""

from hangwatch_coordinator.catalog.errors.rows import (
    BAD_MACHINE,
    BAD_SETUP,
    BUG,
    BUG_THAT_MAY_PASS,
    NCCL_WARNING,
    OUTAGE_THAT_MAY_LAST,
    SETUP_THAT_MAY_PASS,
    UNKNOWN,
    row,
)
from hangwatch_coordinator.model.errors import ErrorKind
from hangwatch_coordinator.model.terms import FaultOf, Retry

_COMPLETION = r"NET/IB.{0,40}?Got completion (?:from peer \S+ )?(?:with )?(?:error |status=)"
_CONNECT = r"(?:[Cc]onnect to|Call to connect|[Ss]ocket(?:Start|Poll)Connect)(?!.*retrying)"
_CHOOSE_INTERFACE = (
    "Set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME to the interface that joins the nodes; `ip "
    "addr` lists them."
)

PORT_DOWN = row(
    r"Got async (?:error )?event ?: port error",
    OUTAGE_THAT_MAY_LAST,
    "An InfiniBand port went down shortly before the job failed.",
    "Check that port with `ibstat`. If it stays down or keeps dropping, retry without that node.",
    triggers=NCCL_WARNING,
)
"""NCCL goes on after this warning, so it can explain a failure but is none by itself."""

ROWS = (
    row(
        _COMPLETION + r"(?:12\b|IBV_WC_RETRY_EXC_ERR)",
        (FaultOf.NETWORK, Retry.ELSEWHERE),
        "InfiniBand gave up on a peer that did not answer. Either end, or a switch between them, "
        "may be at fault.",
        "Check `ibstat` at both ends, and retry without those nodes. With NCCL_IB_TIMEOUT=22, a "
        "job survives a short outage. If the job never got a step done, check NCCL_IB_HCA and "
        "NCCL_IB_GID_INDEX.",
        kind=ErrorKind.LOST_PEER,
        triggers=(*NCCL_WARNING, "Got completion"),
    ),
    row(
        _COMPLETION + r"(?:4\b|IBV_WC_LOC_PROT_ERR)",
        SETUP_THAT_MAY_PASS,
        "The InfiniBand adapter was not allowed to reach the GPU's memory.",
        "Have PCI ACS or the IOMMU switched off on that node. NCCL_NET_GDR_LEVEL=0 avoids direct "
        "access, but is slower.",
        triggers=NCCL_WARNING,
    ),
    row(
        _COMPLETION + r"|NET/OFI Request (?:\S+ )?completed with error"
        r"|mlx5: \S+ got completion with error",
        OUTAGE_THAT_MAY_LAST,
        "A transfer between two nodes failed. The link is down, or the peer had gone.",
        "Read the peer's log for an earlier error. If it has none, check the adapters at both "
        "ends.",
        kind=ErrorKind.LOST_PEER,
        triggers=(*NCCL_WARNING, "got completion with error"),
    ),
    row(
        r"async (?:fatal |error )?event ?: local catastrophic error",
        BAD_MACHINE,
        "The node's InfiniBand adapter failed.",
        "`dmesg` on that node shows what the adapter's driver found.",
        triggers=NCCL_WARNING,
    ),
    PORT_DOWN,
    row(
        r"ranks has already checked in|mismatch in (?:rank count|info) from procs"
        r"|Invalid rank requested|have assigned same rank",
        BAD_SETUP,
        "The ranks' numbers do not fit the size of the job: one is used twice, or is too high.",
        "Check RANK and WORLD_SIZE of each. Under Slurm, start one launcher on each node or one "
        "task for each GPU, and not both.",
        triggers=NCCL_WARNING,
    ),
    row(
        r"Call to ibv_(?:modify_qp|reg_\w+|create_[cq][qp]) failed(?!.*retrying)"
        r"|Error: network IB not found",
        SETUP_THAT_MAY_PASS,
        "NCCL could not set up a connection over InfiniBand or RoCE.",
        "Check NCCL_IB_HCA and NCCL_IB_GID_INDEX against `ibstat` and `show_gids`, and that "
        "`ulimit -l` is unlimited. NCCL_IB_DISABLE=1 falls back to sockets.",
        triggers=NCCL_WARNING,
    ),
    row(
        r"Could not find real path of /sys/class/pci_bus",
        SETUP_THAT_MAY_PASS,
        "NCCL could not read the node's PCI devices, as under WSL or in a container without /sys.",
        "Upgrade NCCL, or make /sys visible to the job.",
        triggers=NCCL_WARNING,
    ),
    row(
        r"WARN NET/OFI (?:Couldn't|Unable to|Creating new endpoint).*(?:RC: -?\d|failed)",
        SETUP_THAT_MAY_PASS,
        "NCCL's libfabric plugin could not set up a connection, as over AWS's EFA.",
        "Check that `fi_info` lists the adapter in the job's environment, that `ulimit -l` is "
        "unlimited, and that the plugin matches libfabric. NCCL_NET=Socket avoids the plugin.",
        triggers=NCCL_WARNING,
    ),
    row(
        # Within one container or link, such an address is right, and a dead peer refuses.
        _CONNECT + r".{0,80}\b(?:(?:172\.17\.0|192\.168\.122)\.1<"
        r"|(?:(?:172\.17|169\.254)\.\d+\.\d+|fe80:\S+)<(?!.*(?:refused|reset)))",
        BAD_SETUP,
        "NCCL chose an interface that does not reach the other nodes, such as docker0.",
        _CHOOSE_INTERFACE,
        triggers=NCCL_WARNING,
    ),
    row(
        r"[Nn]o socket interface found|[Nn]o usable listening interface"
        r"|Unable to find (?:address for|interface for)|No interface found in the same subnet",
        BAD_SETUP,
        "The node has no network interface of the name that the job asks for.",
        _CHOOSE_INTERFACE,
        triggers=NCCL_WARNING,
    ),
    row(
        _CONNECT + r".*(?:No route to host|Network is unreachable|timed out|connection abort)",
        SETUP_THAT_MAY_PASS,
        "NCCL could not reach another rank. It chose the wrong interface, a firewall is in the "
        "way, or that rank had gone.",
        f"{_CHOOSE_INTERFACE} Open all TCP ports between the nodes.",
        kind=ErrorKind.LOST_PEER,
        triggers=NCCL_WARNING,
    ),
    row(
        _CONNECT + r".*Connection refused",
        UNKNOWN,
        "Another rank refused NCCL's connection. It had gone, or the address is not its own.",
        f"Read the other ranks' logs for an earlier error. If there is none: {_CHOOSE_INTERFACE}",
        kind=ErrorKind.LOST_PEER,
        triggers=NCCL_WARNING,
    ),
    row(
        r"NCCL WARN.*(?:Failed to execute operation Connect|Proxy Call to rank \d+ failed)",
        UNKNOWN,
        "NCCL could not connect to another rank, which had probably failed already.",
        "Read the other ranks' logs for an earlier error or warning.",
        kind=ErrorKind.LOST_PEER,
        triggers=NCCL_WARNING,
    ),
    row(
        r"gloo.*(?:connect |remote=)\[127\.0\.1\.1\]",
        SETUP_THAT_MAY_PASS,
        "gloo tried to reach a rank at a loopback address, to which its host's name resolves.",
        _CHOOSE_INTERFACE,
    ),
    row(
        r"op\.preamble\.length <= op\.nbytes|collective mismatch (?:error|in your code)",
        BUG,
        "The ranks passed tensors of different sizes to one call.",
        "Make every rank make the same calls, with the same shapes and dtypes.",
    ),
    row(
        r"[Mm]essage truncated ?: receiv(?:ed|ing) [\d,]+ bytes instead of",
        BUG_THAT_MAY_PASS,
        "NCCL got a message of another size than it expected. The ranks' calls differ, or their "
        "versions or settings of NCCL do, or another program connected to its port.",
        "Make every rank make the same calls with the same shapes, and compare the nodes' NCCL.",
        triggers=NCCL_WARNING,
    ),
)
