"""What any command needs: messages, safe writes, processes, signals and the settings' base classes."""
