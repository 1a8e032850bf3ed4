"""Plain ResNets, rebuilt so that they run faster."""
