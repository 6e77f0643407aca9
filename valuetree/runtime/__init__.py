"""Messages, files, devices, processes and settings, which every other package uses."""
