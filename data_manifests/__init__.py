"""One TOML manifest for each dataset that vqa-pipe knows by name."""
