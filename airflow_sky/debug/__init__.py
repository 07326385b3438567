"""Sets a past try up again, and fetches what it has left in the store."""
