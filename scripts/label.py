"""Correct masks in the browser. `--help` shows the keys and examples."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from wsseg.cli.label import main

    main()
