"""What `tensorex status` reports."""
