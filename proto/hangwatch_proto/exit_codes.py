"""The exit codes by which a process shows that it was told to stop."""

import signal


def codes_of(*signals: signal.Signals) -> frozenset[int]:
    """Return the codes of a death by these signals, and those that shells and handlers give it."""
    return frozenset(code for number in signals for code in (-number, 128 + number))


CANCEL_EXIT_CODES = codes_of(signal.SIGINT, signal.SIGTERM)
HANGUP_EXIT_CODES = codes_of(signal.SIGHUP)
