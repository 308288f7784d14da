"""A reader's own process. It may be another Python's, with only that reader, pyarrow and numpy.

Over the connection it gets a recipe and a set-up, then one (lake, job) after another. It replies to
each message with a dict, which has "error" if the reader raised.
"""

import os
import sys
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection


def serve(connection: Connection) -> None:
    recipe, setup = connection.recv()
    reader = recipe.start(setup)
    try:
        connection.send({})
        while True:
            lake, job = connection.recv()
            start = time.perf_counter()
            answer = reader.run(lake, job)
            connection.send({"seconds": time.perf_counter() - start, "answer": answer})
    finally:
        reader.stop()


if __name__ == "__main__":
    os.set_inheritable(int(sys.argv[1]), False)
    with Connection(int(sys.argv[1])) as parent:
        try:
            with suppress(EOFError):  # no more work
                serve(parent)
        except Exception as error:
            traceback.print_exc()
            parent.send({"error": f"{type(error).__name__}: {error}"[:300]})
