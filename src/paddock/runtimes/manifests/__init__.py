"""Kubernetes objects as plain data. They need neither a cluster nor an extra."""
