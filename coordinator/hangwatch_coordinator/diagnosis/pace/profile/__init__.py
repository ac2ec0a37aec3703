"""From the samples of a profile to where time goes, and where ranks differ."""
