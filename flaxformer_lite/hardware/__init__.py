"""What a device can do, where arrays live, and how a step is spread over devices."""
