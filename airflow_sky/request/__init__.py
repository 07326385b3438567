"""A task's rendered arguments as typed requests, and the launch plans that are made from those."""
