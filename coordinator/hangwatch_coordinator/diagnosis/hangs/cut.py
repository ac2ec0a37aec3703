"""Finds the node or link that keeps data from moving, from each node's own view."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from hangwatch_coordinator.diagnosis.hangs.limits import (
    FLAP_SHARE,
    RETRY_MARGIN_S,
    UNANSWERED_S,
)
from hangwatch_coordinator.model.assessment import Span
from hangwatch_coordinator.model.collectives import MatchedCollective
from hangwatch_coordinator.model.evidence import Job, Node
from hangwatch_coordinator.model.network import Cut, CutScope, NetworkView, NotStarted, Unanswered
from hangwatch_coordinator.model.records import Record

_Views = Sequence[tuple[Node, NetworkView]]


def find_cut(job: Job) -> Cut | None:
    """Return the signs that the job's network drops data, or None if there are none."""
    views = [(node, node.network) for node in job.nodes if node.network and not node.silent]
    count = len({node.name for node in job.nodes}) if views else 0
    stuck = [(n, r) for n, view in views for r in view.routes if r.unanswered_since is not None]
    # The ranks of one node need no port to reach one another.
    down_ports = {n.name: view.down_ports for n, view in views if view.down_ports and count > 1}
    if not (stuck or down_ports):
        return None
    owners, unanswered, links = _owners_of_addresses(views), [], []
    for node, route in stuck:
        # A server that is swamped leaves requests to connect unanswered too.
        receiver = None if route.is_connecting else owners.get(route.peer)
        unanswered.append(Unanswered(node.name, receiver, route))
        has_lasted = node.heard_at - (route.unanswered_since or 0.0) >= UNANSWERED_S
        if has_lasted and receiver not in (None, node.name):
            links.append(unanswered[-1])
    named = _common_ends(links)
    if without_link := (down_ports.keys() & named if links else set(down_ports)):
        named = without_link
    elif len(named) == 1 and _is_still_answered(min(named), links, views, owners):
        named = set()
    if len(named) == 1:
        scope = CutScope.NODE
    elif len(named) == 2 and (links or count == 2):
        scope = CutScope.LINK if count > 2 else CutScope.ONLY_LINK
    else:
        scope, named = CutScope.WIDE if links or down_ports else CutScope.UNPROVEN, set()
    return Cut(scope, sorted(named), unanswered, down_ports)


def may_be_over(cut: Cut, still: Span, stall_after_s: float) -> bool:
    """Return whether the cut may have been a short one, after which TCP has not tried again yet.

    TCP doubles its wait after each try, so a pause can last twice as long as the cut behind it.
    """
    flap_s = FLAP_SHARE * stall_after_s
    tried = [each.route.sent_at for each in cut.unanswered if each.route.sent_at is not None]
    if not tried or max(tried) - still.since >= flap_s:
        return False
    return still.until - still.since < 2 * flap_s + RETRY_MARGIN_S


def find_not_started(
    job: Job, collectives: Sequence[MatchedCollective], records: Mapping[int, Record]
) -> NotStarted | None:
    """Return the one node whose GPUs have not begun a collective that all ranks have queued.

    Most records never show that a call has started. So this counts only if at least half of the
    members' records do show it.
    """
    for collective in collectives:
        if collective.absent or collective.unrecorded:
            continue
        members = [n for made in collective.calls for n in made.ranks]
        members = [number for number in members if number not in collective.finished]
        late = {number for number in members if not records[number].has_started_call}
        if late and 2 * len(late) <= len(members):
            names = {rank.node for rank in job.ranks if rank.rank in late}
            if len(names) == 1:
                return NotStarted(names.pop(), sorted(late))
    return None


def _owners_of_addresses(views: _Views) -> dict[str, str]:
    """Return the node that has each address. Containers behind NAT may share one, and get none."""
    names: dict[str, set[str]] = defaultdict(set)
    for node, view in views:
        for address in view.addresses:
            names[address].add(node.name)
    return {address: min(each) for address, each in names.items() if len(each) == 1}


def _common_ends(links: Collection[Unanswered]) -> set[str]:
    """Return the nodes that are at one end of every link: one, both ends of one link, or none."""
    ends = [{each.sender, each.receiver or ""} for each in links]
    return set.intersection(*ends) if ends else set()


def _is_still_answered(
    name: str, links: Collection[Unanswered], views: _Views, owners: Mapping[str, str]
) -> bool:
    """Return whether the node has exchanged data with a further node since the cut.

    Then it is not cut off, and may only be the one that all talk to, as the store's host is. Its
    other addresses do not count, since a node may have a second network that is sound.
    """
    cut_at = min(each.route.unanswered_since or 0.0 for each in links)
    addresses = {end for each in links for end in (each.route.local, each.route.peer)}
    own = {address for address in addresses if owners.get(address) == name}
    affected = {owners.get(address) for address in addresses}
    return any(
        route.answered_at is not None
        and route.answered_at > cut_at + UNANSWERED_S
        and not own.isdisjoint((route.local, route.peer))
        and not {owners.get(route.local), owners.get(route.peer)} <= affected | {None}
        for _, view in views
        for route in view.routes
    )
