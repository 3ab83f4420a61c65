"""The `nbkit` command."""
