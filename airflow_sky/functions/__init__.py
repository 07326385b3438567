"""``@task.sky``: packs a function with all that it uses, and reads what it returns."""
