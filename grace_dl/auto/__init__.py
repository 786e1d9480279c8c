"""`auto`: times the safe methods on the first real steps, and keeps the one that suits the job."""
