"""SkyPilot with its own SSH runner, rsync, Ray and autostop, on a cloud whose nodes are namespaces of this machine."""
