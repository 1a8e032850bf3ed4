"""The two networks: tensors in, tensors out."""
