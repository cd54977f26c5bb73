"""This folder times selfspec beside its peers, tunes it, and checks it on a machine."""
