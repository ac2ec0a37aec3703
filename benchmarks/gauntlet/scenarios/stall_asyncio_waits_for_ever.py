"""An event loop awaits a reply that never comes, and a timer keeps waking it."""

# /// expect
# kind = "stall"
# causes = ["io", "sleep", "lock"]
# culprits = [0]
# flags = ["--stall-after", "10"]
# within = 22
# ///
import asyncio

import kit


async def keep_alive():
    while True:
        await asyncio.sleep(0.2)


async def fetch_rewards():
    await asyncio.gather(keep_alive(), asyncio.Event().wait())


def main():
    rank, train_step = kit.start(), kit.trainer()
    for step in range(10_000):
        train_step()
        if step == 60 and rank == 0:
            kit.fault()
            asyncio.run(fetch_rewards())  # <-


main()
