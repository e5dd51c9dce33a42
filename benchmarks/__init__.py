"""Paddock against other CPU engines, and against the limit of the machine."""
