"""Starts Spendfuse when the program first imports LangChain, so that others pay nothing.

`spendfuse.pth` imports this module when SPENDFUSE_RULES or SPENDFUSE_URL is set, because
`opentelemetry-instrument` may fail to load any instrumentor and still run the program. It imports
nothing itself: even wrapt, which has such import hooks, takes longer than Python does to start.
"""

import sys


class _Tripwire:
    def find_spec(self, name: str, *_: object) -> None:
        if name == "langchain_core" and not self.tripped:
            self.tripped = True
            from spendfuse.startup import start

            start()

    tripped = False


if "langchain_core" in sys.modules:
    _Tripwire().find_spec("langchain_core")
else:
    sys.meta_path.insert(0, _Tripwire())
