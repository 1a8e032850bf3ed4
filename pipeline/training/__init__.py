"""Store -> batches -> checkpoints -> scores."""
