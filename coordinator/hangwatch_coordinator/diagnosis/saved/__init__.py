"""What is particular to the verdict on saved files: there, a rank's silence is evidence too."""
