"""Finding the processes that a test started, directly or through a server."""

from contextlib import suppress

import psutil


def children(module="", *, of=None):
    """Living descendants, of this process by default, that run a module of Paddock's."""
    found = []
    for child in psutil.Process(of).children(recursive=True):
        with suppress(psutil.Error):
            if any(part.startswith(f"paddock.{module}") for part in child.cmdline()):
                found.append(child)
    return found


def has_ended(process):
    """An orphan stays a zombie where nothing reaps it, as in many containers."""
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
