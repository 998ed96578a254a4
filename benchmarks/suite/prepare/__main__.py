import sys

from benchmarks.suite.prepare.command import main

if __name__ == "__main__":
    main(sys.argv[1:])
