"""An engine that is a Python object is called in its own event loop, which an update must not block."""

import asyncio


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None
