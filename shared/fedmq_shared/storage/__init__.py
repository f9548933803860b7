"""Files on disk: durable writes, tensor files, and the folders of runs and clients."""
