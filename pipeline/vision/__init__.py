"""Frames to features: backbones, preprocessing and batching."""
