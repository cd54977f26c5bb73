"""An EAGLE-3 head in the files that other engines load."""
