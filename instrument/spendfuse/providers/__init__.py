"""The only code that knows providers' HTTP clients and reply formats."""
