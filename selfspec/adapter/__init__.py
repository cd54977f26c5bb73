"""Adapters: trained heads as folders, in this package and on the Hub."""
