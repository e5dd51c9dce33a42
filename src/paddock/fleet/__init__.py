"""The deployed models: their names, admission and draining."""
