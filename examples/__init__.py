"""Example trainers, with the models and datasets they share. Run them with `python -m`."""
