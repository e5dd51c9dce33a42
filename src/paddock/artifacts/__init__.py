"""The stored form of a prepared model."""
