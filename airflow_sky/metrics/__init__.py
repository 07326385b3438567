"""The metrics that jobs report: where they are kept, and how ``stop_early`` compares a mapped task's trials by them."""
