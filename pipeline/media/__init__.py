"""Which frames to take, and the decoders that fetch them."""
