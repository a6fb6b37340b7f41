"""What agents have used and cost."""
