"""The protocols that the server speaks. Each has a file, with the `Body` that it reads and the `Reply` that it writes.

`chat` and `completions` are answered as they come. `responses` and `messages` are translated to a chat first.
"""
