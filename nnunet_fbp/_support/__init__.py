"""What every package needs and none is about: errors, files, threads and memory."""
