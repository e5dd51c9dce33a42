"""What becomes of a submission: its stages, its background work, and the reconciler."""
