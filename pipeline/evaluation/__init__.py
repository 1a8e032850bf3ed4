"""Predictions, scores, baselines and ensembles."""
