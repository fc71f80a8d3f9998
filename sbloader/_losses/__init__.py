"""Recorded losses: the table by dataset index, and the buffer in front of it."""
