"""The tiles' scores over a whole scan, and the way from them to labels."""
