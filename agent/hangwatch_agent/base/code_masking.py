"""Takes the comments out of source code, and hides each literal that is not known to be harmless.

All code stays as it is, also that in the fields of an f-string, since facts are read from it.
"""

import keyword
import re
import tokenize
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from hangwatch_agent.base.code_tokens import (
    CLOSING,
    UNREADABLE,
    Literal,
    Token,
    statements,
    text_between,
)
from hangwatch_agent.base.literals import Treatment, treatments
from hangwatch_proto.frames.syntax import HIDDEN

_KEYWORDS = {*keyword.kwlist, "match", "case", "type", "lazy"}
_VALUES = (tokenize.NAME, tokenize.NUMBER, tokenize.STRING)
_NUMBER_FORMAT = re.compile(r"(?::[<>^=+ ,_.\d-]{0,6}[a-z%]?)?\}")
_CONVERSION = re.compile(r"(?:![rsa])?\Z")
_FIELD_CHARS = 300
"""A longer field is hidden whole. That also bounds how deep f-strings in f-strings are followed."""


class MaskedCode(NamedTuple):
    """Source code as it may leave the node, line for line, and the secrets that it held."""

    lines: list[str]
    secrets: frozenset[str]


def mask_code(lines: Sequence[str]) -> MaskedCode:
    """Masks a whole file, or as much of one as there is."""
    if not lines:
        return MaskedCode([], frozenset())
    bare = [line.lstrip() for line in lines]  # So that no indentation is an error.
    pieces, at = [], (0, 0)
    secrets: set[str] = set()
    not_code: set[int] = set()
    for statement in statements(bare):
        not_code.update(_rows_that_are_not_code(statement))
        for token, shown in sorted(_replacements(statement, secrets), key=lambda r: r[0].start):
            pieces += [text_between(bare, at, token.start), shown]
            at = token.end
    pieces.append(text_between(bare, at, (len(bare) - 1, len(bare[-1]))))
    masked = "".join(pieces).split("\n")
    for row in not_code:
        masked[row] = HIDDEN
    indented = [
        line if text == rest else (line.removesuffix(rest) + text).rstrip()
        for line, rest, text in zip(lines, bare, masked, strict=True)
    ]
    return MaskedCode(indented, frozenset(secrets))


@lru_cache(maxsize=1024)
def mask_excerpt(text: str) -> tuple[str, frozenset[str]]:
    """Masks code whose file is not at hand, as in a traceback. Returns it, and its secrets."""
    lines, secrets = mask_code(text.split("\n"))
    return "\n".join(lines), secrets


def _replacements(statement: Sequence[Token], secrets: set[str]) -> Iterator[tuple[Token, str]]:
    code, has_literal = [], False
    for token in statement:
        if token.kind == tokenize.COMMENT:
            yield token, ""
        elif token.kind == UNREADABLE:
            yield token, _hidden(token.text)
        else:
            code.append(token)
            has_literal |= token.kind in (tokenize.STRING, tokenize.NUMBER)
    for token, treatment in treatments(code) if has_literal else ():
        if token.kind == tokenize.STRING:
            literal = Literal.of(token.text)
            yield token, _masked_string(literal, is_shown=treatment is Treatment.SHOW)
            if treatment is Treatment.SECRET:
                secrets.add(literal.body)
        elif treatment is not Treatment.SHOW:
            yield token, HIDDEN


def _masked_string(literal: Literal, *, is_shown: bool) -> str:
    body, pieces, at = literal.body, [], 0
    fixed = str if is_shown else _hidden
    for start, code_end, end in literal.fields() or ():
        code, rest = body[start + 1 : code_end], body[code_end:end]
        conversion = _CONVERSION.search(code)
        assert conversion is not None
        if len(code) > _FIELD_CHARS:
            code = _hidden(code)
        elif not code.isidentifier():
            code = mask_excerpt(code[: conversion.start()])[0] + conversion[0]
        rest = rest if _NUMBER_FORMAT.fullmatch(rest) else f":{_hidden(rest)}}}"
        pieces += [fixed(body[at:start]), "{", code, rest]
        at = end
    return "".join([literal.prefix, literal.quote, *pieces, fixed(body[at:]), literal.quote])


def _hidden(text: str) -> str:
    """Keeps the line breaks, so that all lines keep their numbers."""
    return text and HIDDEN + "\n" * text.count("\n")


def _rows_that_are_not_code(statement: Sequence[Token]) -> Iterator[int]:
    """Yields the lines where two values stand side by side, which Python never allows.

    Such a line is prose: the middle of a string whose start we have not seen, or no Python at all.
    """
    for left, right in pairwise(statement):
        if right.kind in _VALUES or right.kind == UNREADABLE or right.text == "{":
            is_value = left.kind in _VALUES or left.text in CLOSING
            is_joined = left.kind == tokenize.STRING and right.kind in (left.kind, UNREADABLE)
            has_keyword = left.text in _KEYWORDS or right.text in _KEYWORDS
            if is_value and not (is_joined or has_keyword) and left.end[0] == right.start[0]:
                yield right.start[0]
