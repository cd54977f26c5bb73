"""An adapter is a folder of trained heads. It lies on a disk, on the Hub or inside this package."""
