"""Private: what the operators do when their tasks run. They import it only then, so that DAGs parse quickly."""
