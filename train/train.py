"""`selfspec train` as a script, for `accelerate launch`. It takes the same options."""

import sys

from selfspec.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
