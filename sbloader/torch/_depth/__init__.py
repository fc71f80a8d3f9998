"""DepthScheduler: predictor-corrector training of a shallow and a deep model."""
