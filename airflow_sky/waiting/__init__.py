"""What a task and its trigger say to each other, and the one way to wait, defer and resume."""
