"""`python -m benchmarks`."""

import sys

from benchmarks import arguments, commands

if __name__ == "__main__":
    args = arguments.parse(sys.argv[1:])
    sys.exit(int(getattr(commands, args.command)(args)))
