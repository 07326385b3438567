"""What runs inside SkyPilot's environment. Each sandbox gets a copy, as the top-level package ``sky_sandbox``.

So imports within it are relative, and it never imports ``airflow_sky``. ``conditions``, ``layout``, ``nodes``,
``ports`` and ``processes`` do not import ``sky`` either, and are shared with the code that controls the sandbox.
"""
