"""The eager backend calls the model's own layers, and so serves any family, device and weight format."""
