"""The deployed models: their names, admission, loading, the memory budget and draining."""
