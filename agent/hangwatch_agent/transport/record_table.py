"""Sends each record once on a stream, and spreads large ones over several heartbeats."""

from hangwatch_agent.base.masking import Masker
from hangwatch_agent.probe.records import Group
from hangwatch_agent.tracking.ranks.record import AnnotatedRecord, site_key
from hangwatch_agent.transport.stack_table import StackTable
from hangwatch_proto import limits
from hangwatch_proto import watch_pb2 as pb
from hangwatch_proto.formats.values import clean

_BYTES = limits.HEARTBEAT_BYTES // 8
_ITEMS = limits.RECORDS_PER_HEARTBEAT // 4
"""Once records and their stacks have added this much to a heartbeat, the rest wait for the next."""


class RecordTable:
    """The records that one stream has carried, and that a rank still names."""

    def __init__(self, stacks: StackTable) -> None:
        self.has_backlog = False
        """Whether records did not fit into this heartbeat."""
        self._by_calls: dict[bytes, int] = {}
        self._stacks, self._heartbeat = stacks, pb.Heartbeat()
        self._sent: set[int] = set()
        self._named: set[int] = set()
        self._bytes = self._items = 0

    def begin(self, heartbeat: pb.Heartbeat) -> None:
        """Begin a heartbeat. The coordinator drops a record that a heartbeat does not name."""
        self._heartbeat, self._sent, self._named = heartbeat, self._named, set()
        self._bytes, self._items, self.has_backlog = 0, 0, False
        self._by_calls = {}

    def id_of(self, record: AnnotatedRecord, masker: Masker) -> int:
        """Return the record's id on this stream, or 0 if it has to wait for a later heartbeat."""
        if record.id not in self._sent and record.id not in self._named:
            if not self._add_stacks(record):
                self.has_backlog = True
                return 0
            message = _encode_calls(record, self._stacks, masker)
            first = self._by_calls.setdefault(message.SerializeToString(), record.id)
            if first != record.id:
                message = pb.Record(same_calls_as=first)
            message.MergeFrom(_encode_rest(record, self._stacks, masker))
            self._heartbeat.records.append(message)
            self._bytes += message.ByteSize()
            self._items += sum(map(len, (message.calls, message.kinds, message.groups)))
        self._named.add(record.id)
        return record.id

    def _add_stacks(self, record: AnnotatedRecord) -> bool:
        """Add a record's stacks, and tell whether there was room for them and for the record."""
        new = self._heartbeat.stacks
        for stack in [*record.sites.values(), *record.synced_sites, record.bypass, None]:
            if self._bytes > _BYTES or self._items > _ITEMS:
                return False
            count = len(new)
            if stack and not self._stacks.id_of(stack):
                return False
            if len(new) > count:
                self._bytes += new[-1].ByteSize()
                self._items += 1 + len(new[-1].frames)
        return True


def _encode_calls(annotated: AnnotatedRecord, stacks: StackTable, masker: Masker) -> pb.Record:
    """Encode the part of a record that is mostly the same on all of a node's ranks."""
    calls = annotated.record.calls
    kinds = {kind: index for index, kind in enumerate(dict.fromkeys(call.kind for call in calls))}
    sites = {site: stacks.id_of(stack) for site, stack in annotated.sites.items()}
    return pb.Record(
        kinds=[
            pb.CallKind(
                group=kind.group,
                operation=kind.operation,
                elements=kind.elements,
                dtype=kind.dtype,
                site=sites.get(site_key(kind), 0),
                thread=clean(masker.name(kind.thread)),
                is_p2p=kind.is_p2p,
                peer=kind.peer,
                is_connecting=kind.is_connecting,
            )
            for kind in kinds
        ],
        calls=[kinds[call.kind] for call in calls],
        sequences=[call.sequence for call in calls],
    )


def _encode_rest(annotated: AnnotatedRecord, stacks: StackTable, masker: Masker) -> pb.Record:
    def name(text: str) -> str:
        return clean(masker.name(text))

    def group(one: Group) -> pb.Group:
        return pb.Group(
            name=name(one.name),
            description=name(one.description),
            members=[number for run in one.members for number in (run[0], len(run), run.step)],
            backend=one.backend,
            own_rank=one.own_rank,
            has_calls=one.has_calls,
            on_stream=one.on_stream,
            needs_all_ranks=one.needs_all_ranks,
            store_host=name(one.store_host),
            store_port=one.store_port,
        )

    record = annotated.record
    return pb.Record(
        id=annotated.id,
        groups=map(group, record.groups),
        unfinished=[index for index, call in enumerate(record.calls) if not call.is_finished],
        synced=[
            pb.SyncedValue(
                library=value.library,
                key=name(value.key),
                hook=name(value.hook),
                site=stacks.id_of(site),
                is_current=value.is_current,
            )
            for value, site in zip(record.synced, annotated.synced_sites, strict=True)
        ],
        joining=record.joining and group(record.joining),
        has_calls=record.has_calls,
        creation_count=record.creation_count,
        issued=record.issued,
        has_started_call=record.has_started_call,
        bypass=stacks.id_of(annotated.bypass),
    )
