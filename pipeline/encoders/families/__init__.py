"""One module for each family of encoders. They are asked in alphabetical order whether a name is theirs."""
