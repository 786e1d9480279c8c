"""GRACE's classes, call forms and spec strings, as adapters in front of the engine."""
