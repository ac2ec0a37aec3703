"""Decides which literals of a statement are known to be harmless, and which are secrets.

A string is harmless if it is one of the words that training code is full of, or a plain name in a
place where names stand: a key, a logged name, or one side of a comparison. Next to a name that
announces a secret, none is. Nor is what is looked up among accounts.
"""

import keyword
import re
import tokenize
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from itertools import islice, takewhile
from typing import NamedTuple

from hangwatch_agent.base.code_tokens import CLOSING, OPENING, Literal, Token
from hangwatch_agent.base.secret_signs import handles_secrets, holds_accounts, looks_random

_COMMON_WORD = re.compile(
    r"(?:cuda|cpu|xpu|mps)(?::\d{0,2})?|meta|gpu|nccl|gloo|mpi|ucc|xccl|cpu:gloo,cuda:nccl|env://"
    r"|spawn|fork|forkserver|__main__|(?:LOCAL_|GLOBAL_|NODE_)?RANK|(?:LOCAL_)?WORLD_SIZE"
    r"|(?:local_|global_)?rank|master|main|worker|ddp|fsdp|[dtpce]p|auto|none|mean|sum|min|max|avg"
    r"|train|training|val|valid|validation|validate|eval|test|fit|predict|epoch|step|loss"
    r"|(?:b?float|bf|fp|u?int)(?:8|16|32|64)|utf-?8|ascii|[rwax](?:[bt]?\+?|\+b)"
    r"|localhost|127\.0\.0\.1|\d|(?:\\[nrt]|\W|_){0,3}"
)
"""Harmless in any place: devices, backends, stages, types, file modes and separators."""
_NAME = re.compile(r"[\w./@:-]{0,48}", re.A)
_NAME_PIECE = re.compile(
    r"(?:[a-z]{0,20}|[A-Z]{1,20})(?:\d{1,3}[a-z]?)?|[a-z]{0,12}(?:[A-Z][a-z]{2,12}){1,4}"
)
"""What stands between the separators of a name that a person chose, such as `conv2d`."""
_PHRASE = re.compile(r"[A-Za-z]+\d*(?:-[A-Za-z]+\d*){2,}(?:-\d+)?")
"""Passphrases join their words with hyphens, where names in code mostly have underscores."""
_COMPARED_WORD = re.compile(r"[A-Za-z_./-]*|\d{1,3}")
"""Passwords are compared too, and most have digits or signs among their letters."""
_KEY_ARGUMENT = {
    **dict.fromkeys(("get", "getenv", "pop", "setdefault", "get_group", "get_local_rank"), 0),
    **dict.fromkeys(("log", "log_metric", "log_scalar", "add_scalar", "add_scalars"), 0),
    **dict.fromkeys(("record_function", "range_push", "register_buffer"), 0),
    **dict.fromkeys(("getattr", "hasattr", "setattr"), 1),
}
"""Functions that take a key or a logged name, and the position of that argument."""
_NAMING_OPTIONS = {
    "backend", "device", "device_type", "map_location", "dtype", "precision", "strategy", "stage",
    "split", "mode", "reduction", "reduce_fx", "monitor", "group_desc", "mesh_dim", "encoding",
}  # fmt: skip
_COMPARISONS = ("==", "!=", "in")
_COMPARING_METHODS = ("startswith", "endswith")
_SECRET_DIGITS = 4
"""Next to a secret's name, a number with this many digits may be a PIN."""


class Treatment(Enum):
    """What is done with a literal."""

    SHOW = auto()
    HIDE = auto()
    SECRET = auto()
    """It is hidden, and is so surely a secret that it is also masked in exception text."""


class _Place(NamedTuple):
    """Where in its statement a token stands."""

    clause: int
    """Counts the parts between `and`, `or` and the like, which have nothing to do with another."""
    bracket: str = ""
    """The innermost one that is open."""
    before_bracket: str = ""
    argument: int = 0
    """How many commas have come since that bracket."""
    is_among_accounts: bool = False
    """Whether that bracket belongs to a collection of accounts, as in `self.users.get(`."""


def treatments(code: Sequence[Token]) -> Iterator[tuple[Token, Treatment]]:
    """Yields each string of a statement that has no comments, and each number to be hidden."""
    places = list(_places(code))
    texts = [token.text for token in code] + ["", ""]  # Also for the indexes -1 and -2.
    names = [_name_in(token) for token in code] + ["", ""]
    sensitive = {p.clause for name, p in zip(names, places, strict=False) if _announces(name)}
    for at, (token, place) in enumerate(zip(code, places, strict=True)):
        if token.kind == tokenize.NUMBER:
            if place.clause in sensitive and len(token.text) >= _SECRET_DIGITS:
                yield token, Treatment.HIDE if token.text.isdecimal() else Treatment.SHOW
        elif token.kind == tokenize.STRING:
            text = _fixed_text(Literal.of(token.text))
            is_joined = any(each.endswith(("'", '"')) for each in (texts[at - 1], texts[at + 1]))
            is_name = _is_plain_name(text) and not is_joined and token.text[0] not in "bB"
            is_name = is_name and not _is_looked_up_among_accounts(texts, at, place)
            is_key = is_name and _is_key(texts, at, place)
            is_common = bool(_COMMON_WORD.fullmatch(text))
            if place.clause in sensitive:
                is_shown = not text or (is_key and handles_secrets(text))  # environ["HF_TOKEN"]
            else:
                is_word = is_common or (is_name and bool(_COMPARED_WORD.fullmatch(text)))
                is_compared = is_word and _is_compared(texts, at, place)
                is_shown = is_key or is_compared or (is_common and not sensitive)
            if is_shown:
                yield token, Treatment.SHOW
            else:
                owner = "" if is_key or is_common else _owner(texts, names, at, place)
                # A constant like IMAGE_KEY = "pixel_values" may be what a KeyError is about.
                is_secret = _announces(owner.lower() if is_name else owner)
                yield token, Treatment.SECRET if is_secret else Treatment.HIDE


def _places(code: Sequence[Token]) -> Iterator[_Place]:
    clause, before, is_loop_target = 0, "", False
    brackets = [("", "", 0, False)]
    is_accounts = False  # Whether the chain of attributes, calls and subscripts so far names any.
    is_compound = keyword.iskeyword(code[0].text)
    for token in code:
        text = token.text
        if text in OPENING:
            brackets.append((text, before, 0, is_accounts))
        elif text in CLOSING and len(brackets) > 1:
            is_accounts = brackets.pop()[3]
        elif text == ",":
            brackets[-1] = (*brackets[-1][:2], brackets[-1][2] + 1, brackets[-1][3])
        elif text in ("and", "or", ";") or (text == ":" and is_compound and len(brackets) == 1):
            clause += 1
        if token.kind == tokenize.NAME:
            is_accounts = holds_accounts(text) or (is_accounts and before == ".")
        elif text not in (".", "=", *CLOSING):
            is_accounts = False
        yield _Place(clause, *brackets[-1])
        # The `in` of a `for` compares nothing: it may go through a list of passwords.
        before = "" if text == "in" and is_loop_target else text
        is_loop_target = text == "for" or (is_loop_target and text != "in")


def _is_looked_up_among_accounts(texts: Sequence[str], at: int, place: _Place) -> bool:
    """Whether this is the string in `users["..."]`, `users = {"...": 1}` or `"..." in users`."""
    if place.is_among_accounts:
        return True
    if texts[at + 1] not in ("in", "not"):
        return False
    rest = islice(texts, at + 1, None)
    operand = takewhile(lambda text: text in (".", "in", "not") or _is_variable(text), rest)
    return any(map(holds_accounts, operand))


def _is_key(texts: Sequence[str], at: int, place: _Place) -> bool:
    before, after = texts[at - 1], texts[at + 1]
    if before == "=":
        return texts[at - 2] in _NAMING_OPTIONS and after in (",", ")", "")
    if before not in (place.bracket, ","):
        return False
    if place.bracket == "{":
        return after == ":"
    if place.bracket == "[":
        return after in (",", "]") and _ends_a_value(place.before_bracket)
    return after in (",", ")") and _KEY_ARGUMENT.get(place.before_bracket) == place.argument


def _is_compared(texts: Sequence[str], at: int, place: _Place) -> bool:
    before, after = texts[at - 1], texts[at + 1]
    if before in (place.bracket, ",") and after in (",", *CLOSING):
        return place.before_bracket in ("in", *_COMPARING_METHODS)
    return before in _COMPARISONS or after in (*_COMPARISONS, "not")


def _owner(texts: Sequence[str], names: Sequence[str], at: int, place: _Place) -> str:
    """Returns the name that a string is given to.

    That is `a` in `a="..."`, `{"a": "..."}`, `b["a"] == "..."`, `getenv("a", "...")` or `a("...")`.
    """
    if texts[0] in ("raise", "assert"):  # That string is the exception's own message.
        return ""
    if place.bracket == "(" and _announces(place.before_bracket):
        return place.before_bracket
    if texts[at - 1] == "," and place.before_bracket in _KEY_ARGUMENT:
        return names[at - 2]
    if texts[at - 1] not in ("=", ":", "==", "!="):
        return ""
    if at == 4 and texts[1] == ":":  # a: str = "..."
        return names[0]
    return names[at - 3 if texts[at - 2] == "]" else at - 2]


def _ends_a_value(text: str) -> bool:
    """Whether a square bracket after this token is a subscript, and not a list."""
    return text in CLOSING or _is_variable(text)


def _is_variable(text: str) -> bool:
    return text.isidentifier() and not keyword.iskeyword(text)


def _name_in(token: Token) -> str:
    if token.kind == tokenize.STRING:
        body = Literal.of(token.text).body
        return body if _NAME.fullmatch(body) else ""
    return token.text if token.kind == tokenize.NAME else ""


def _announces(name: str) -> bool:
    return bool(name) and name != "pass" and handles_secrets(name)


def _fixed_text(literal: Literal) -> str:
    """Returns the body without its replacement fields."""
    pieces, at = [], 0
    for field in literal.fields() or ():
        pieces.append(literal.body[at : field.start])
        at = field.end
    return "".join([*pieces, literal.body[at:]])


def _is_plain_name(text: str) -> bool:
    if not _NAME.fullmatch(text) or "//" in text or (len(text) >= 16 and looks_random(text)):
        return False
    pieces = re.split(r"[_./@:-]", text)
    if _PHRASE.fullmatch(text) and not any(
        len(p) > 2 and _COMMON_WORD.fullmatch(p) for p in pieces
    ):
        return False
    return all(map(_NAME_PIECE.fullmatch, pieces))
