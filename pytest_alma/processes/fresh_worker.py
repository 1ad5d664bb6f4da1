"""The entry point where a worker is a fresh interpreter, and no fork."""

import os
from typing import NoReturn

from .channel import Channel


def main() -> NoReturn:
    channel = Channel.from_standard_streams()
    channel.send(os.getpid())
    # Only now, since the parent waits for the id.
    from .serving import serve

    serve(channel)
