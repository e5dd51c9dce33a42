"""Measurements beyond throughput: sharing the machine, starting up, memory and growth."""
