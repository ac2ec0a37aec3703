"""Takes stack samples, from the probe or with py-spy, within the CPU budget."""
