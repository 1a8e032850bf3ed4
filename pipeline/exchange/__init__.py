"""Features to and from other programs' files."""
