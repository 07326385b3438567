"""Triggers for SkyPilot. Those that operators and sensors defer to are private."""

__all__: list[str] = []
