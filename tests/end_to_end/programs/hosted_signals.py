"""Makes a call, then waits for SIGTERM, for which it may have a handler of its own."""

import signal
import sys
import time


def leave(number, frame):
    print("own handler", flush=True)
    sys.exit(7)


if "handles" in sys.argv:
    signal.signal(signal.SIGTERM, leave)

import hosted  # noqa: E402

print(hosted.ask("acme"), flush=True)
sys.stdin.readline()
print(hosted.ask("acme"), flush=True)
time.sleep(300)
