"""Where tasks run: in this process, or on Dask workers. Nothing here knows what the tasks do."""
