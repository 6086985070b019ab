"""What `narrowcast verify` checks."""
