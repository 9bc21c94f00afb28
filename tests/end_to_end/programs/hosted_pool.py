"""Twenty calls in a pool, whose `with` block ends by terminating the workers."""

import multiprocessing
import sys

import hosted

if __name__ == "__main__":
    hosted.ask("acme")
    with multiprocessing.get_context(sys.argv[1]).Pool(2) as pool:
        print(*pool.map(hosted.ask, ["acme"] * 20, chunksize=1))
