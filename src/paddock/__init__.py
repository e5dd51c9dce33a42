"""Paddock: quantize, serve and rank chat models."""
