"""The exit codes that do not show a failure of the rank's own, live or in a log."""

import signal

VICTIM_CODES = (1, -signal.SIGABRT)
"""A rank ends so when it loses a peer or times out, and also after most errors of its own."""
STOPPED_CODES = (-signal.SIGINT, -signal.SIGTERM, -signal.SIGHUP)
"""A rank ends so when it is told to stop, and has no handler for that."""
