"""Masks secrets in the little text that leaves a node: source lines, exceptions and paths."""

import re
from collections.abc import Iterable, Mapping, Sequence

MASK = "***"

_NAME_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET_NAME = re.compile(
    r"(?:token|secret|passw(?:or)?d|passphrase|pwd|credentials?|auth|authorization|signature|cookie"
    r"|dsn|webhook|(?:api|access|private|license|signing|encryption)_?key)(?:_|$)"
)
_HARMLESS_NAME = re.compile(
    r"(?:^|_)(?:pad|eos|bos|unk|sep|cls|mask|next|start|end|stop|special|image|per|max)_token"
    r"|_(?:ids?|idx|index|path|file|dir|sock|name|type|count|len|length|size|loss|acc|error)$"
)
_PLAUSIBLE_KEY = re.compile(r"(?=\D*\d)[A-Za-z0-9+=-]{8,}")
_NOT_A_SECRET = re.compile(r"-|[~.]*/[a-z0-9_./-]*$|.*\.py$")
_SHELL_FOLDERS = ("PWD", "OLDPWD")

_LITERAL = re.compile(r"""(\"{3}|'{3}|["'])((?:\\.|\\$|(?!\1)[^\\])*)(\1|$)""")
_NAME_BEFORE = re.compile(
    r"""(?<![\w-])([\w-]+)(?:["'],|["']?\]?\s*(?::\s*\w+\s*=|[=!]=|[=:]|(?=\()))"""
    r"\s*(?:([(\[])\s*)?[rbfu]{0,2}$",
    re.I,
)
_NEXT_ITEM = re.compile(r"\s*(?:,\s*)?[rbfu]{0,2}", re.I)
_ASSIGNMENT = re.compile(r"""(?<![\w-])([\w-]+)["']?\s*[=:]\s*["']?(?:(?:Bearer|Basic) )?""")
_VALUE = re.compile(r"""(?<=")[^"]+|(?<=')[^']+|[^\s"'&,;){]+""")
_IN_URL = re.compile(r"(://[^\s/:@]*:)[^\s/]+(?=@)")
_BEARER = re.compile(r"\b(Bearer |Basic (?![a-z]+\b))[\w.~+/=-]{6,}")
_WORD = re.compile(r"[A-Za-z0-9_+=-]{16,}")
_KNOWN_FORM = re.compile(
    r"\b(?:(?:hf|gh[pousr])_[A-Za-z0-9]{16}|sk-|github_pat_|glpat-|xox[a-z]-|A[KS]IA[A-Z0-9]{12}|eyJ)"
)


class Masker:
    def __init__(self, known: Iterable[str] = ()) -> None:
        self._known = sorted({value for value in known if len(value) >= 6}, key=len, reverse=True)

    @classmethod
    def for_process(cls, arguments: Sequence[str], environment: Mapping[str, str]) -> "Masker":
        """One that also knows the very secrets that the process was given."""
        given = [pair for pair in environment.items() if pair[0] not in _SHELL_FOLDERS]
        for argument, following in zip(arguments, [*arguments[1:], ""], strict=False):
            name, equals, value = argument.partition("=")
            if equals or name.startswith("-"):
                given.append((name, value if equals else following))
        # Masking a path, or whatever follows a switch like --use-auth-token, would ruin the stacks.
        return cls(
            value
            for name, value in given
            if _is_secret(name, value) and not _NOT_A_SECRET.match(value)
        )

    def name(self, text: str) -> str:
        """For paths and names, which often look random and are useless once masked."""
        for value in self._known:
            text = text.replace(value, MASK)
        return text

    def prose(self, text: str) -> str:
        text = _BEARER.sub(rf"\1{MASK}", _IN_URL.sub(rf"\1{MASK}", self.name(text)))
        text = _mask_assigned(text)
        return _WORD.sub(lambda word: MASK if _looks_random(word[0]) else word[0], text)

    def code(self, line: str) -> str:
        """Mask inside the string literals and the comment of a line, and leave the code alone."""
        pieces, position, in_secret_tuple = [], 0, False
        for literal in _LITERAL.finditer(line):
            before = line[position : literal.start()]
            if "#" in before:
                break
            quote, content, closing = literal.groups()
            secret = in_secret_tuple = in_secret_tuple and bool(_NEXT_ITEM.fullmatch(before))
            named = _NAME_BEFORE.search(line[max(0, literal.start() - 80) : literal.start()])
            if named and _is_secret(named[1], content):
                secret, in_secret_tuple = True, bool(named[2])
            pieces += [before, quote, MASK if secret and content else self.prose(content), closing]
            position = literal.end()
        code, hash_sign, comment = line[position:].partition("#")
        return self.name("".join([*pieces, code, hash_sign, self.prose(comment)]))


def _is_secret(name: str, value: str) -> bool:
    words = "_".join(_NAME_WORD.findall(name)).lower()
    if _HARMLESS_NAME.search(words):
        return False
    if _SECRET_NAME.search(words) or name.endswith("_KEY"):
        return True
    # Most keys in training code name a metric or a tensor, and may be what explains the hang.
    return words.rpartition("_")[2] == "key" and bool(_PLAUSIBLE_KEY.fullmatch(value))


def _mask_assigned(text: str) -> str:
    pieces, position = [], 0
    for assignment in _ASSIGNMENT.finditer(text):
        value = _VALUE.match(text, assignment.end()) if assignment.start() >= position else None
        if value and _is_secret(assignment[1], value[0]):
            pieces += [text[position : value.start()], MASK]
            position = value.end()
    return "".join([*pieces, text[position:]])


def _looks_random(word: str) -> bool:
    if _KNOWN_FORM.search(word):
        return True
    switches = len(re.findall(r"[A-Za-z](?=\d)|\d(?=[A-Za-z])", word))
    return switches >= 5 and any(len(piece) >= 8 for piece in re.split("[_-]", word))
