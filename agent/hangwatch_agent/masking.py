"""Masks secrets in the little text that leaves a node: source lines, exceptions and paths."""

import re
from collections.abc import Iterable, Mapping, Sequence

MASK = "***"

_SECRET_NAME = (
    r"(?:api_?key|[_-]key|\bkey|token|secret|passw(?:or)?d|passphrase|pwd|credentials?"
    r"|auth(?:orization)?|signature|cookie|dsn|webhook)"
)
_NAMED = re.compile(rf"{_SECRET_NAME}(?![a-z])", re.I)
_LITERAL = re.compile(r"""(["'])((?:\\.|(?!\1)[^\\])*)(\1|$)""")
_NAME_BEFORE = re.compile(
    rf"""{_SECRET_NAME}(?![a-z])\w*["']?\]?\s*(?::\s*\w+\s*)?(?:[=:(]|[=!]=|(?<=["']),)"""
    r"""\s*[(\[]?[rbfu]{0,2}$""",
    re.I,
)
_ASSIGNED = re.compile(
    rf"""({_SECRET_NAME}(?![a-z])\w*["']?\s*[=:]\s*["']?(?:(?:Bearer|Basic) )?)[^\s"'&,;)]+""", re.I
)
_IN_URL = re.compile(r"(://[^\s/:@]*:)[^\s/@]+(?=@)")
_BEARER = re.compile(r"\b((?:Bearer|Basic) )[\w.~+/=-]{6,}")
_WORD = re.compile(r"[A-Za-z0-9_+=-]{16,}")
_KNOWN_PREFIX = re.compile(r"(?:hf_|sk-|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|AKIA|ASIA|eyJ)")


class Masker:
    def __init__(self, known: Iterable[str] = ()) -> None:
        self._known = sorted({value for value in known if len(value) >= 6}, key=len, reverse=True)

    @classmethod
    def for_process(cls, arguments: Sequence[str], environment: Mapping[str, str]) -> "Masker":
        """One that also knows the very secrets that the process was given."""
        known = [value for name, value in environment.items() if _NAMED.search(name)]
        for argument, following in zip(arguments, [*arguments[1:], ""], strict=False):
            name, equals, value = argument.partition("=")
            if _NAMED.search(name) and (equals or name.startswith("-")):
                known.append(value if equals else following)
        return cls(known)

    def name(self, text: str) -> str:
        """For paths and names, which often look random and are useless once masked."""
        for value in self._known:
            text = text.replace(value, MASK)
        return text

    def prose(self, text: str) -> str:
        text = _BEARER.sub(rf"\1{MASK}", _IN_URL.sub(rf"\1{MASK}", self.name(text)))
        text = _ASSIGNED.sub(rf"\1{MASK}", text)
        return _WORD.sub(lambda word: MASK if _looks_random(word[0]) else word[0], text)

    def code(self, line: str) -> str:
        """Mask inside the string literals and the comment of a line, and leave the code alone."""
        pieces, position = [], 0
        for literal in _LITERAL.finditer(line):
            before = line[position : literal.start()]
            if "#" in before:
                break
            quote, content, closing = literal.groups()
            named = _NAME_BEFORE.search(line, max(0, literal.start() - 80), literal.start())
            pieces += [before, quote, MASK if named and content else self.prose(content), closing]
            position = literal.end()
        code, hash_sign, comment = line[position:].partition("#")
        return self.name("".join([*pieces, code, hash_sign, self.prose(comment)]))


def _looks_random(word: str) -> bool:
    if _KNOWN_PREFIX.match(word):
        return True
    switches = len(re.findall(r"[A-Za-z](?=\d)|\d(?=[A-Za-z])", word))
    return switches >= 5 and any(len(piece) >= 8 for piece in re.split("[_-]", word))
