"""What makes the ranks on different nodes one job."""

import hashlib
import socket
from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path

import psutil

from hangwatch_agent.base.deadline import ReaderPool
from hangwatch_agent.discovery.model import (
    number,
)
from hangwatch_agent.discovery.variables import is_first_node, scheduler_id
from hangwatch_proto.address import Address


@cache
def boot_id() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return socket.gethostname()


def digest(*values: object) -> str:
    """Return a hash of values from a job's environment, which leave the node only in this form."""
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


def identity(uid: int, environment: Mapping[str, str]) -> str:
    # torchrun's nodes meet under the run id, and jobs with different ones may share a master.
    run_id = environment.get("TORCHELASTIC_RUN_ID", "none")
    return digest(uid, scheduler_id(environment), number(environment, "MASTER_PORT"), run_id)


def master_names(
    environment: Mapping[str, str], network: int, *, spans_nodes: bool, readers: ReaderPool
) -> list[str]:
    """Return a digest of each spelling of the master that another node might use."""
    typed = environment.get("MASTER_ADDR", "").strip().lower()
    here = digest(boot_id(), network)
    if not typed:
        return [here, digest("no master")] if spans_nodes else [here]
    names = {typed, *(readers.try_read(("resolve", typed), partial(_resolve, typed)) or ())}
    loopback = {name for name in names if Address(name, 0).is_loopback}
    names -= loopback
    if not spans_nodes:
        return [here]
    if loopback and is_first_node(environment) and network == _own_network():
        # The first node is often told "localhost", while the others are told its real name.
        names.add(socket.gethostname().lower())
        names |= {
            address.address
            for addresses in psutil.net_if_addrs().values()
            for address in addresses
            if address.family == socket.AF_INET and not address.address.startswith("127.")
        }
    return sorted({digest(name) for name in names} | ({here} if loopback else set()))[:64]


def _own_network() -> int:
    return Path("/proc/self/ns/net").stat().st_ino


def _resolve(host: str) -> set[str]:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except UnicodeError:  # Not a host name at all.
        return set()
    return {str(address[0]) for *_, address in found}
