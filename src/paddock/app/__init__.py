"""The front process: it owns the port and the signals, and wires the rest together."""
