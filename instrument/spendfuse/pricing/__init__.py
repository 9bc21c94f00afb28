"""Usage to money, and bounds before a call."""
