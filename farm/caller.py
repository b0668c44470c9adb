"""The request that a Python model is serving, for the clients that the model itself uses.

A worker runs one batch at a time, so this is per process, and threads that the model starts see it too.
"""

via: str | None = None  # FARM/WORKER/MODEL
deadline: float | None = None  # on time.monotonic(), which all processes of a host share
