"""What `narrowcast bench` times."""
