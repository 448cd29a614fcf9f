"""The orientation in which a scan is given to a network."""
