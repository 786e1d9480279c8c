"""Exchanges the optimizer's weight updates every few steps, instead of gradients. docs/updates.md states the rule."""
