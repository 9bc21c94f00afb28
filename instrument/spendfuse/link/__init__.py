"""The program's link to its collector: spool, export, leases, rules and kills."""
