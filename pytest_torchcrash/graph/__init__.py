"""Facts become edges between failures and waits, and one walk follows them. It is all pure."""
