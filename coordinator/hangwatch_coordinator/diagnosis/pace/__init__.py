"""Says how fast a job runs, where its time goes, and which ranks slow it down."""
