"""The CPU kernel: C sources, and the code that builds and calls them."""
