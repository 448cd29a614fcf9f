"""The verdict on a scan: reasons, in plain words, for a person to look at its result."""
