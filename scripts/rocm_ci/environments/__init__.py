"""Makes the environment that a mode's tests run in."""
