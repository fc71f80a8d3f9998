"""The ways to produce an epoch's batches: from a plan, or from freshly scored pools."""
