"""The `kvrelay` command, with the stores that installed packages provide."""

import signal
import sys

from kvrelay import _native


def main() -> int:
    # Python's handler would run only once the command has ended.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # With `-m`, a folder `kvrelay` in the working directory would take the package's place.
    program = "import sys; del sys.path[0]; from kvrelay.__main__ import main; sys.exit(main())"
    return _native.command([sys.executable, "-c", program], ["kvrelay", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
