"""Blind battles between submissions, and what their votes say."""
