"""What runs in SkyPilot's environment, as the package `sky_rig`. Only `layout` is also imported from outside it."""
