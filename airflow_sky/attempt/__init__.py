"""What one try of a task does on its worker, from its request to its result."""
