"""The fingerprint, the plans and the preprocessed data."""
