"""A model's side of a chat: how a conversation is written for it, where its turn ends, and how its reply is read."""
