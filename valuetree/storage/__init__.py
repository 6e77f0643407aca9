"""What valuetree stores: checkpoints and generations."""
