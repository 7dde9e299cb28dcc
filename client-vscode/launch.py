"""Starts the bundled server. Run as `python -I -S`, so that no package of the user's can shadow ours."""

import importlib.machinery
import os
import sys

BUNDLE = os.path.join(os.path.dirname(os.path.abspath(__file__)), "bundled")

if __name__ == "__main__":
    if sys.argv[1:] == ["--probe"]:
        # libcst's parser is compiled for each version of Python, and the bundle has only some.
        parsers = (os.path.join(BUNDLE, "libcst", "native" + end) for end in importlib.machinery.EXTENSION_SUFFIXES)
        sys.exit(0 if any(map(os.path.exists, parsers)) else 1)
    sys.path.insert(0, BUNDLE)
    from torchwise.__main__ import main

    main()
