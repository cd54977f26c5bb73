"""What selfspec needs of the operating system: the machine, its files and its locks."""
