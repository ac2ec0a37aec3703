"""Finds the ranks that a new process group waits for, and ranks that describe it differently."""

import itertools
from collections import defaultdict
from collections.abc import Mapping
from functools import cache

from hangwatch_coordinator.diagnosis.calls.limits import COMPARED_NEW_GROUPS
from hangwatch_coordinator.model.collectives import GroupConflict
from hangwatch_coordinator.model.evidence import Job
from hangwatch_coordinator.model.records import Group, Record
from hangwatch_proto.address import Address

_DEFAULT_GROUP = "0"


def find_group_conflict(job: Job, records: Mapping[int, Record]) -> GroupConflict | None:
    """Return the ranks that describe one process group differently, if any do."""
    return (
        _conflict_among_new_groups(job, records)
        or _conflict_among_stores(job, records)
        or _conflict_among_finished_groups(records)
    )


def ranks_awaited_by_creator(creator: Record, records: Mapping[int, Record]) -> list[int]:
    """Return the ranks whose records show that they have not come to the group's creation.

    `records` are those of the ranks that are creating no group.

    A rank outside the group returns from the call before the members do, so only its count of
    creations tells. Groups with hashed names may have been created by their members alone, which
    makes the counts differ.
    """
    group = creator.joining
    if group is None or group.name == _DEFAULT_GROUP or not creator.creation_count:
        return []
    is_counted = group.needs_all_ranks and all(each.name.isdigit() for each in creator.groups)
    return [
        number
        for number in (records if is_counted else group.ranks())
        if (record := records.get(number))
        and 0 < record.creation_count < creator.creation_count
        and all(each.name != group.name for each in record.groups)
    ]


def _conflict_among_new_groups(job: Job, records: Mapping[int, Record]) -> GroupConflict | None:
    """Return the ranks that disagree on the members, size or ranks of a group being created."""
    joining = {number: r.joining for number, r in sorted(records.items()) if r.joining}
    distinct = dict.fromkeys(_name_and_members_of(group) for group in joining.values())
    for group in itertools.islice(distinct, COMPARED_NEW_GROUPS):
        is_default = group.name == _DEFAULT_GROUP
        versions: dict[Group, list[int]] = defaultdict(list)
        for number in records if is_default else filter(records.__contains__, group.ranks()):
            if version := _version_of(group, records[number]):
                versions[_name_and_members_of(version)].append(number)
        # Fewer may be right: a job can be several worlds, each of which numbers its own ranks.
        is_too_large = is_default and group.size > job.world_size == len(joining)
        if len(versions) > 1 or is_too_large:
            return GroupConflict(_most_common_first(versions), is_default)
        if is_default and group.size == job.world_size:
            claims: dict[int | None, list[int]] = defaultdict(list)
            for number, each in joining.items():
                claims[each.own_rank].append(number)
            for claimed, ranks in claims.items():
                if claimed is not None and len(ranks) > 1:
                    return GroupConflict([(group, ranks)], is_default, claimed)
    return None


def _conflict_among_stores(job: Job, records: Mapping[int, Record]) -> GroupConflict | None:
    """Return the ranks of one world that look for its store at different addresses.

    One host has many names. So two names count as different only if one is a loopback address, used
    on another node than rank 0's.
    """
    nodes = {rank.rank: rank.node for rank in job.ranks}
    versions: dict[tuple[int, str], tuple[Group, list[int]]] = {}
    is_local = cache(lambda host: Address(host, 0).is_loopback)
    for number, record in sorted(records.items()):
        if (group := record.joining) and group.store_port and group.size == job.world_size:
            is_astray = is_local(group.store_host) and nodes[number] != nodes.get(0, nodes[number])
            key = group.store_port, nodes[number] if is_astray else ""
            versions.setdefault(key, (group, []))[1].append(number)
    if len(versions) < 2:
        return None
    # In a tie rank 0 stays first, as it hosts the store. A loopback address is never right.
    ordered = sorted(versions, key=lambda key: (bool(key[1]), -len(versions[key][1])))
    return GroupConflict([versions[key] for key in ordered], True, is_about_store=True)


def _conflict_among_finished_groups(records: Mapping[int, Record]) -> GroupConflict | None:
    """Return a group that one of its members has under the same name, with other members.

    A wrong `new_group` can return: NCCL connects only at the first call, and gloo may connect to
    the addresses that its peers left under that name.
    """
    by_name: dict[str, dict[int, tuple[int, ...]]] = defaultdict(dict)
    for number, record in records.items():
        if record.joining and record.joining.name == _DEFAULT_GROUP:
            continue  # Its groups are destroyed ones, whose names are being used again.
        for group in record.groups:
            # Other names are hashes, which unrelated groups can share.
            if group.members and group.name.isdigit() and group.name != _DEFAULT_GROUP:
                by_name[group.name].setdefault(number, group.members)
    for name, held in by_name.items():
        holders: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for number, members in held.items():
            holders[members].append(number)
        clashing = {
            version
            for members in holders
            for number in Group(name, members).ranks()
            if held.get(number, members) != members
            for version in (members, held[number])
        }
        if clashing:
            versions = {Group(name, members): holders[members] for members in sorted(clashing)}
            return GroupConflict(_most_common_first(versions), is_default_group=False)
    return None


def _most_common_first(versions: Mapping[Group, list[int]]) -> list[tuple[Group, list[int]]]:
    return sorted(versions.items(), key=lambda each: -len(each[1]))


def _version_of(group: Group, record: Record) -> Group | None:
    """Return what a member takes this group to be. torch names groups by counting them."""
    own = (record.joining, *record.groups) if record.joining else record.groups
    named = next((each for each in own if each.name == group.name), None)
    is_renamed = record.joining is not None and record.joining.members == group.members
    return named or (record.joining if is_renamed else None)


def _name_and_members_of(group: Group) -> Group:
    return Group(group.name, group.members)
