"""The native CPU engine: ids in, ids and scores out."""
