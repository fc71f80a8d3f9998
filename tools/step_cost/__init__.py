"""The per-step overhead of sbloader without selection (`keep=1`), in each framework."""
