"""This folder holds the seven classic methods of speculative sampling. The default path uses nothing from here."""
