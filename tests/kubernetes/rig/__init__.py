"""SkyPilot on a real Kubernetes of one node, which lives in namespaces and cgroups of this machine."""
