"""Models that turn pictures into features, and the ways to run them fast."""
