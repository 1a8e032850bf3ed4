"""`vqa-pipe demo`: two small datasets, rendered here, through extraction, training and evaluation."""
