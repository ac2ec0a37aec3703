"""Has moved to `formats.flight_recorder`."""

from hangwatch_proto.formats.flight_recorder import operation_name as operation_name
