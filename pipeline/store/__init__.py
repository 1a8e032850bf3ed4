"""The Zarr layout; no other package knows it."""
