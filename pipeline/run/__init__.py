"""The stage graph, and where its tasks run."""
