"""The errors that say why a file cannot be used. Whoever catches one adds the file's name."""


class DumpError(Exception):
    """A file is of a kind that we read, but it is damaged or over a limit."""


class CutDump(DumpError):
    """A rank was killed as it wrote its dump. Those of the other ranks are still of use."""


class NoDump(DumpError):
    """A file is of no kind that we read. In a folder or an archive, it is only skipped."""
