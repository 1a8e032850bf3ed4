"""Commands that use several of the other packages."""
