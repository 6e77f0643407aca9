"""The networks that a training holds, and how they are placed on the devices."""
