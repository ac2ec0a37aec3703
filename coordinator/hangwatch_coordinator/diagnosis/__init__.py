"""Turns the evidence on a job into findings. `diagnose.diagnose` runs the stages in this order:

1. `ranks` finds what each source of evidence indicates for each rank.
2. `calls` matches the calls in the ranks' records, and `hangs.wait_graph` finds who waits for whom.
3. `ranks.assess` decides, once, whether each rank can still move.
4. `hangs` judges a pause by where its waits end. `deaths` finds the first failure and growing
   memory, `pace` finds slow ranks, and `saved` gives the verdict on a dead job's files.

A live deadlock takes two rounds. The first diagnosis has only counts and stacks, and names the
ranks whose records it wants. The coordinator asks their agents, and a later one has the proof.
"""
