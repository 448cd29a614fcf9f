"""Where tiles are run and added up: in blocks on the host, or all on one of torch's devices."""
