"""Tells whether a name announces a secret, and whether a word looks like one."""

import re
from functools import lru_cache

_NAME_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET_NAME = re.compile(
    r"(?:token|secrets?|passw(?:or)?ds?|passphrase|pwd|credentials?|auth|authorization|signature"
    r"|cookie|dsn|webhook|(?:api|access|private|license|signing|encryption)_?keys?)(?:_|$)"
    r"|pass$|(?:^|_)(?:pw|passcode|creds?|pat|psk|jwt|sas|bearer)$"
)
_HARMLESS_NAME = re.compile(
    r"(?:^|_)(?:pad|eos|bos|unk|sep|cls|mask|next|start|end|stop|special|image|per|max)_token"
    r"|_(?:ids?|idx|index|path|file|dir|sock|name|type|count|len|length|size|loss|acc|error)$"
    r"|_(?:mode|method|enabled|required|timeout)$"
    r"|(?:(?:^|_)(?:by|com|n|num|per|one|two)|ward|first|second|last|single|multi|low|high)_?pass$"
)
"""Names that hold a secret-like word and mean something else, such as pad_token."""
_SECRET_IN_CODE = re.compile(
    r"(?:^|_)(?:(?:login|logon|sign_?in|authenticate|authorize)(?:_|$)|(?:log_in|otp|pin)$)"
)
"""More names that count in source code, where a wrong guess only hides a literal."""
_ACCOUNT_STORE = re.compile(
    r"(?:^|_)(?:vault|key_?(?:ring|chain|store)|wallet|htpasswd)s?(?:_|$)"
    r"|(?:^|_)(?:users|user_?names|accounts?|admins|logins|(?:user|account)s?_(?:db|table|store))$"
)
_PLAUSIBLE_KEY = re.compile(r"(?=\D*\d)[A-Za-z0-9+=-]{8,}")
_KNOWN_FORM = re.compile(
    r"\b(?:(?:hf|gh[pousr])_[A-Za-z0-9]{16}|sk-|github_pat_|glpat-|xox[a-z]-|A[KS]IA[A-Z0-9]{12}|eyJ)"
)
"""The prefixes of well-known kinds of token."""
_SWITCH = re.compile(r"[A-Za-z](?=\d)|\d(?=[A-Za-z])")


def is_secret(name: str, value: str = "") -> bool:
    """Whether a variable, option or parameter of this name holds a secret."""
    words = _words(name)
    if _HARMLESS_NAME.search(words):
        return False
    if _SECRET_NAME.search(words) or name.endswith("_KEY"):
        return True
    # Most keys in training code name a metric or a tensor, and may be what explains the hang.
    return words.rpartition("_")[2] == "key" and bool(_PLAUSIBLE_KEY.fullmatch(value))


@lru_cache(maxsize=4096)
def handles_secrets(name: str) -> bool:
    """Whether a name in source code is that of a secret, or of a function that logs in."""
    return is_secret(name) or bool(_SECRET_IN_CODE.search(_words(name)))


@lru_cache(maxsize=4096)
def holds_accounts(name: str) -> bool:
    """Whether a name in source code is that of a collection of accounts or secrets."""
    return bool(_ACCOUNT_STORE.search(_words(name)))


def has_token_prefix(word: str) -> bool:
    return bool(_KNOWN_FORM.search(word))


def looks_random(word: str) -> bool:
    """Whether a long word is a well-known kind of token, or mixes letters and digits as keys do."""
    if has_token_prefix(word):
        return True
    return len(_SWITCH.findall(word)) >= 5 and any(len(p) >= 8 for p in re.split("[_-]", word))


def _words(name: str) -> str:
    return "_".join(_NAME_WORD.findall(name)).lower()
