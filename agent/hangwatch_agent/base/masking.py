"""Masks secrets in the text of a running job: its exceptions, names and paths.

Source code is masked the other way round, by `code_masking`.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from urllib.parse import quote, unquote

from hangwatch_agent.base.code_masking import mask_excerpt
from hangwatch_agent.base.secret_signs import has_token_prefix, is_secret, looks_random

MASK = "***"

_DISTINCT_CHARS = 6
"""A secret this long is masked wherever it occurs. A shorter one may be part of any word."""
_SHORTEST_SECRET_CHARS = 3
"""From this length on, a secret is masked where it stands as a whole word."""

_NOT_A_SECRET = re.compile(
    r"[~.]*/[a-z0-9_./-]*$|.*\.py$|(?i:true|false|yes|off|none|null|auto|(?:en|dis)abled)$"
)
"""Values that are a path, a script or a switch, whatever their name."""
_SHELL_FOLDERS = ("PWD", "OLDPWD")

_SCHEME = r"(?i:(?:Bearer|Basic|Token|Digest|Negotiate|NTLM|OAuth|(?:Api-?)?Key|AWS4[\w-]*) +)?"
_PARAMETER = r"""[\w-]+=(?:"[^"]*"|[^\s"',;]*)"""
_HEADER = re.compile(
    r"""(?i:(?:authorization|cookie)(?:["'],|["']?\]?\s*[=:])|header value:?(?= b?["']))\s*"""
    rf"""(?:b?(?P<quote>["']))?{_SCHEME}"""
    # Of a scheme that we do not know, the name cannot be told from the secret: both are masked.
    rf"""(?P<secret>(?(quote)(?:(?!(?P=quote))[^{{\n])+|(?:(?<=[=:] )[\w-]+ |(?<=[=:])[\w-]+ )?"""
    rf"""(?:{_PARAMETER}(?:[,;] *{_PARAMETER})*(?![^\s"',;])|[^\s"',;{{]+)))"""
)
_ASSIGNMENT = re.compile(r"""(?<![\w-])([\w-]+)["']?\s*[=:]\s*["']?""" + _SCHEME)
_VALUE = re.compile(r"""(?<=")[^"]+|(?<=')[^']+|[^\s"'&,;){]+""")
_USERINFO = re.compile(
    r"://(?P<secret>[^\s/:@]*:(?!\d+/|//)[^\s@]{0,256}(?:@[^\s/@]*)*|[^\s/?#]+)(?=@)"
)
# Each service has its own name for a signature, so any value that is long enough counts as one.
_QUERY = re.compile(
    rf"""(?<=[^\s(])(?:[?&][\w.-]+=|\?(?=[\w%-]+(?![^\s"'&#)])))"""
    rf"""(?P<secret>[^\s"'&#)>{{]{{{_DISTINCT_CHARS},}})"""
)
_BEARER = re.compile(r"\b(?:Bearer |Basic (?![a-z]+\b))(?P<secret>[\w.~+/=-]{6,})")
_CREDENTIALS = (_USERINFO, _QUERY, _HEADER, _BEARER)
"""Places that hold a secret whatever it looks like, in the group `secret`."""
_WORD = re.compile(r"[A-Za-z0-9_+=-]{16,}")
_OPTION = re.compile(r"""(?<![\w-])(--[\w-]+)(?: |["'], ["'])(?!-)""")
"""A command-line option whose value is the next word, in a line or in a printed list."""
_COMMAND = re.compile(
    r"""(?<=Command ')(?P<program>[\[(]'[^\s']*'|[^\s'=]*(?=[\s'])|)(?P<arguments>.*?)"""
    r"(?=' (?:returned non-zero|died with|timed out)|\Z)",
    re.S,
)
"""How the errors of `subprocess` quote a whole command line."""
_QUOTED_SOURCE = re.compile(
    r"""(?P<frame>File "[^"\n]{1,500}", line \d+(?:, in [^\s\\]+)?)"""
    r"""(?P<code>(?:\n[ |]{4}(?![ |]*File ").*)+|\\n {4}(?:(?!\\n {2}File |\\n\w).)*)"""
)
"""The source under a frame of a traceback, which a DataLoader's or Ray's error has in its text."""


class Masker:
    """Replaces secrets in text: those that it was given, and those that look or stand like one."""

    def __init__(self, known: Iterable[str] = ()) -> None:
        spellings = {
            spelling
            for value in known
            for spelling in (value, *value.splitlines(), repr(value)[1:-1], _url_quoted(value))
        }
        self._known = sorted((s for s in spellings if len(s) >= _DISTINCT_CHARS), key=len)[::-1]
        self._known_words = [
            re.compile(rf"(?<!\w){re.escape(spelling)}(?!\w)")
            for spelling in spellings
            if _SHORTEST_SECRET_CHARS <= len(spelling) < _DISTINCT_CHARS
        ]

    @classmethod
    def for_process(cls, arguments: Sequence[str], environment: Mapping[str, str]) -> "Masker":
        """One that also knows the very secrets that the process was given."""
        given = [
            (name, value)
            for name, value in environment.items()
            if not (name in _SHELL_FOLDERS and value.startswith("/"))
        ]
        for argument, following in zip(arguments, [*arguments[1:], ""], strict=False):
            name, equals, value = argument.partition("=")
            if equals or (name.startswith("-") and not following.startswith("-")):
                given.append((name, value if equals else following))
        # Masking a path, or whatever follows a switch like --use-auth-token, would ruin the stacks.
        named = [v for name, v in given if is_secret(name, v) and not _NOT_A_SECRET.match(v)]
        in_urls = [
            unquote(url["secret"].partition(":")[2])
            for _, value in given
            for url in _USERINFO.finditer(value)
        ]
        return cls(named + in_urls)

    def path(self, text: str) -> str:
        """Masks only the secrets that it was given, for text that must otherwise stay exact."""
        for value in self._known:
            text = text.replace(value, MASK)
        return text

    def name(self, text: str) -> str:
        """Masks the name of a thread, a file or a key. These often look random, and are not."""
        text = _mask_credentials(self.path(text))
        return _WORD.sub(lambda word: MASK if _is_token(word[0]) else word[0], text)

    def prose(self, text: str, from_source: Iterable[str] = ()) -> str:
        """Masks the text of an exception. `from_source` are secrets that the code spells out."""
        spelled_out = set(from_source)

        def mask_source(quoted: re.Match[str]) -> str:
            line_break = "\\n" if quoted["code"].startswith("\\") else ""
            code, found = mask_excerpt(quoted["code"].removeprefix(line_break))
            spelled_out.update(found)
            return quoted["frame"] + line_break + code

        text = _QUOTED_SOURCE.sub(mask_source, self._mask_known(text))
        if secrets := {secret for secret in spelled_out if not _NOT_A_SECRET.match(secret)}:
            text = Masker(secrets)._mask_known(text)
        text = _mask_credentials(_COMMAND.sub(_without_arguments, text))
        return _WORD.sub(lambda word: MASK if looks_random(word[0]) else word[0], text)

    def _mask_known(self, text: str) -> str:
        text = self.path(text)
        for word in self._known_words:
            text = word.sub(MASK, text)
        return text


def _url_quoted(value: str) -> str:
    return quote(value, safe="", errors="replace")


def _without_arguments(command: re.Match[str]) -> str:
    program, arguments = command["program"], command["arguments"]
    if arguments in ("", "]", ",)"):
        return command[0]
    if program.startswith(("[", "(")):
        return f"{program}, {MASK}{']' if program[0] == '[' else ')'}"
    return f"{program} {MASK}".lstrip()


def _mask_credentials(text: str) -> str:
    for place in _CREDENTIALS:
        text = place.sub(lambda found: found[0].removesuffix(found["secret"]) + MASK, text)
    return _mask_named_values(_mask_named_values(text, _ASSIGNMENT), _OPTION)


def _mask_named_values(text: str, naming: re.Pattern[str]) -> str:
    pieces, position = [], 0
    for assignment in naming.finditer(text):
        value = _VALUE.match(text, assignment.end()) if assignment.start() >= position else None
        is_a_phrase = assignment[0].lower().startswith("pass:")  # As in "the forward pass: ...".
        if value and not is_a_phrase and is_secret(assignment[1], value[0]):
            pieces += [text[position : value.start()], MASK]
            position = value.end()
    return "".join([*pieces, text[position:]])


def _is_token(word: str) -> bool:
    """A folder's name may begin like a token, but has no long run of letters and digits."""
    return has_token_prefix(word) and any(len(piece) >= 16 for piece in re.split("[_-]", word))
