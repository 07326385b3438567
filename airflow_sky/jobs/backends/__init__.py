"""The places where jobs run. Each one is a `JobBackend`."""
