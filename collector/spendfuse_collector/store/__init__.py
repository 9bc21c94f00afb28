"""Tables and SQL; the only code that knows the database's dialect."""
