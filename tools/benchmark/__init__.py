"""Speed-up at equal error, against the baseline with its schedule shortened to fit."""
