"""Where replicas and heavy jobs run."""
