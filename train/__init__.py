"""PPO and critic fitting. Internal."""
