"""The eager, CUDA and CPU backends are here, with the check at load and the choice among them."""
