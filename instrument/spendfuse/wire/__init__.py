"""What programs and the collector say to each other."""
