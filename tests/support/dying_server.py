"""`dying_server.py ID STAGE ...` is `paddock ...`, but sends itself SIGKILL in that stage."""

import os
import signal
import sys

from paddock.cli.main import main
from paddock.jobs.journal import Journal


def _fatal_at(place, method):
    async def dying(journal, *arguments, **keywords):
        if (journal.id, journal.stage) == place:
            os.kill(os.getpid(), signal.SIGKILL)
        return await method(journal, *arguments, **keywords)

    return dying


if __name__ == "__main__":
    id, stage = sys.argv.pop(1), sys.argv.pop(1)
    # It dies at the stage's first sign of work. The profile's first report precedes its replica.
    for name in ("log", "finish") if stage == "profile" else ("log", "report", "finish"):
        setattr(Journal, name, _fatal_at((id, stage), getattr(Journal, name)))
    main()
