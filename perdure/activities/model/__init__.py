"""The `call_model` activity, and the parts of it that `compact` shares."""
