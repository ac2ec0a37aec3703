"""A module-level GPU loop: each sample shows the same line, and no counter is in sight."""

# /// expect
# kind = "none"
# gpu = true
# flags = ["--busy-after", "20"]
# ///
import kit

rank, loss = kit.start(), kit.gpu()
for _ in range(150):
    loss.launch(300)
    loss.all_reduce()
    loss.item()
kit.finish()
