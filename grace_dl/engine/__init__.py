"""Runs the steps: a session takes gradients, a policy picks their methods, and a channel carries the payloads."""
