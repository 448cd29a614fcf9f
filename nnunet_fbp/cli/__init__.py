"""Thin commands. Each imports what it needs only once its arguments are parsed, so that --help is quick."""
