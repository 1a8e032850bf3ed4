"""Sizes past which input is refused. Each lies well above real data: 8K pictures, a four-hour film."""

FRAME_PIXELS = 8192 * 8192
FRAMES_PER_FILE = 2_000_000
SLOTS_PER_CLIP = 50_000
VALUES_PER_CLIP = 2**29  # of its features in one stream, which are held in memory until they are written
GRID_SIDE = 64
SENTENCE_CHARACTERS = 10_000
SUBTITLE_LINES = 500_000
SUBTITLE_BYTES = 32 * 2**20
TABLE_BYTES = 2**31  # of a file of questions, once it is uncompressed
TABLE_ROWS = 5_000_000
