"""Which tiles are computed, and the sliding window over them."""
