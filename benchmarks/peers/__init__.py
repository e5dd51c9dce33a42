"""The other engines. Files named `*_worker.py` run in their environment, not ours."""
