"""What the engine measures about itself, and the report that it makes of that."""
