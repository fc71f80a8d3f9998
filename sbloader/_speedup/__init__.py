"""The speed-up at equal error, against a baseline whose schedule is shortened to fit."""
