"""Phantoms and a simulated scanner, for the demo, the tests and the studies."""
