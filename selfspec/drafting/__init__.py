"""The drafters of the default path, and the planners that shape their rounds."""
