"""The search for the best competitor, and the check of what it found."""
