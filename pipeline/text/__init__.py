"""Subtitles, tokens, flags and word vectors."""
