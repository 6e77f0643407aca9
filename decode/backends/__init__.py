"""What runs the models for the engine."""
