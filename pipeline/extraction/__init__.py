"""Bringing a store up to date with a dataset: first a plan, then its stages."""
