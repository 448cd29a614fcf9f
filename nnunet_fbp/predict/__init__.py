"""Labelling scans. `pipeline.run_pipeline` shows the stages in order."""
