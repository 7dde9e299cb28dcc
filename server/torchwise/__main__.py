"""`python -m torchwise`, and the `torchwise` command."""

from __future__ import annotations

import gc
import sys

from torchwise.cli.main import run


def main() -> None:
    sys.exit(run(sys.argv[1:], serve=_serve))


def _serve() -> int:
    gc.disable()  # imports make no garbage; the server turns it on again
    from torchwise.lsp.server import serve  # only this command pays for importing pygls

    return serve()


if __name__ == "__main__":
    main()
