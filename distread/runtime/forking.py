"""obstore's threads don't survive a fork, and a child that used it would hang."""

import os

from distread.errors import UnsupportedError

_network_pid: int | None = None


def check_not_forked() -> None:
    """Call before using the network."""
    global _network_pid
    _network_pid = _network_pid or os.getpid()
    if _network_pid != os.getpid():
        raise UnsupportedError(
            "this process was forked after its parent had read from a store, and the storage client does not "
            "survive that. Start workers with 'spawn' or 'forkserver' (in a PyTorch DataLoader, pass "
            "multiprocessing_context='spawn'), or read nothing before the fork"
        )
