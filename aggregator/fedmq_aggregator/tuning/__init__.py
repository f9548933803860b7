"""Plans each round, and tunes every setting that the user left unset."""
