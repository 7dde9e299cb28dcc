"""Starts the bundled server. Run as `python -I -S`, so that no package of the user's can shadow ours."""

import importlib.machinery
import importlib.util
import os
import sys

BUNDLE = os.path.join(os.path.dirname(os.path.abspath(__file__)), "bundled")


def probe():
    """Says why this Python cannot run the server, if it cannot.

    libcst's parser is compiled for some versions of Python, and one architecture. On a Mac its name does not say
    which, so it is loaded.
    """
    parsers = (os.path.join(BUNDLE, "libcst", "native" + end) for end in importlib.machinery.EXTENSION_SUFFIXES)
    parser = next(filter(os.path.exists, parsers), None)
    if parser is None:
        return "The extension has no parser for this version or architecture of Python"
    try:
        importlib.util.module_from_spec(importlib.util.spec_from_file_location("libcst.native", parser))
    except ImportError as error:
        return "The extension's parser does not load: " + str(error)
    return None


if __name__ == "__main__":
    if sys.argv[1:] == ["--probe"]:
        sys.exit(probe())
    sys.path.insert(0, BUNDLE)
    from torchwise.__main__ import main

    main()
