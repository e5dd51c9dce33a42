"""The native engine: ids in, ids and scores out."""
