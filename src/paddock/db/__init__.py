"""What should be running, and what has happened: tables, migrations and leases."""
