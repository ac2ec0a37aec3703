from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Stack(_message.Message):
    __slots__ = ("id", "frames")
    ID_FIELD_NUMBER: _ClassVar[int]
    FRAMES_FIELD_NUMBER: _ClassVar[int]
    id: int
    frames: _containers.RepeatedCompositeFieldContainer[Frame]
    def __init__(self, id: _Optional[int] = ..., frames: _Optional[_Iterable[_Union[Frame, _Mapping]]] = ...) -> None: ...

class Frame(_message.Message):
    __slots__ = ("file", "line", "function", "source", "hands_to", "polls", "edited", "package_path", "installed", "loop_exits", "is_one_sided")
    FILE_FIELD_NUMBER: _ClassVar[int]
    LINE_FIELD_NUMBER: _ClassVar[int]
    FUNCTION_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    HANDS_TO_FIELD_NUMBER: _ClassVar[int]
    POLLS_FIELD_NUMBER: _ClassVar[int]
    EDITED_FIELD_NUMBER: _ClassVar[int]
    PACKAGE_PATH_FIELD_NUMBER: _ClassVar[int]
    INSTALLED_FIELD_NUMBER: _ClassVar[int]
    LOOP_EXITS_FIELD_NUMBER: _ClassVar[int]
    IS_ONE_SIDED_FIELD_NUMBER: _ClassVar[int]
    file: str
    line: int
    function: str
    source: _containers.RepeatedCompositeFieldContainer[SourceLine]
    hands_to: _containers.RepeatedScalarFieldContainer[str]
    polls: bool
    edited: bool
    package_path: str
    installed: bool
    loop_exits: _containers.RepeatedCompositeFieldContainer[SourceLine]
    is_one_sided: bool
    def __init__(self, file: _Optional[str] = ..., line: _Optional[int] = ..., function: _Optional[str] = ..., source: _Optional[_Iterable[_Union[SourceLine, _Mapping]]] = ..., hands_to: _Optional[_Iterable[str]] = ..., polls: bool = ..., edited: bool = ..., package_path: _Optional[str] = ..., installed: bool = ..., loop_exits: _Optional[_Iterable[_Union[SourceLine, _Mapping]]] = ..., is_one_sided: bool = ...) -> None: ...

class SourceLine(_message.Message):
    __slots__ = ("line", "text")
    LINE_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    line: int
    text: str
    def __init__(self, line: _Optional[int] = ..., text: _Optional[str] = ...) -> None: ...
