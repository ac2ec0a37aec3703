"""One job's troubles, and how Lightning's jobs end."""

import os
import signal

import pytest

from hangwatch_agent.tracking.jobs.job import LocalJob
from hangwatch_agent.tracking.ranks.rank import RankTracker
from support.nodes import ASLEEP

# What Lightning's ranks show from outside. Each line on stdin takes the job one stage further.
LIKE_LIGHTNING = """
    import os, signal, subprocess, sys
    def {waits_in}():
        print(os.getpid()); os.read(0, 1); {peer_ends}
    signal.signal(signal.SIGTERM, lambda *_: None)
    if "LOCAL_RANK" in os.environ:
        {waits_in}()
    variables = dict(os.environ, LOCAL_RANK="1", NODE_RANK="0", WORLD_SIZE="2")
    peer = subprocess.Popen([sys.executable, "-u", __file__], env=variables, stdin=subprocess.PIPE)
    input()
    signal.signal(signal.SIGTERM, signal.SIG_DFL); print("left")
    input()
    os._exit({first_code})
"""
REAL_LIGHTNING = """
    import os, time, lightning, torch
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__(); self.layer = torch.nn.Linear(2, 2)
        def training_step(self, batch):
            return self.layer(batch).sum()
        def on_train_batch_end(self, *_):
            if self.global_rank == 0:
                print("ready", flush=True)
                while not self.trainer.received_sigterm:
                    time.sleep(0.05)
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)
    lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", barebones=True, max_epochs=1
    ).fit(Model(), torch.utils.data.DataLoader(torch.ones(100, 2)))
"""


@pytest.mark.parametrize(
    ("broken", "method"),
    [(LocalJob, "observe"), (RankTracker, "observe"), (RankTracker, "failure")],
)
def test_a_bug_that_one_job_meets_costs_no_other_job_and_is_logged_once(
    watched, monkeypatch, caplog, broken, method
):
    unlucky, other = watched.start(ASLEEP), watched.start(ASLEEP)
    watched.until(lambda: watched.still_s(unlucky) and watched.still_s(other))
    victims, working = (watched.job(unlucky), watched.tracker(unlucky)), getattr(broken, method)
    monkeypatch.setattr(
        broken, method, lambda s, *a, **k: 1 / 0 if s in victims else working(s, *a, **k)
    )
    last_seen_at = watched.sent(unlucky).observed_at
    watched.until(lambda: watched.sent(other).observed_at > last_seen_at + 0.3)
    assert watched.sent(unlucky).observed_at == last_seen_at
    assert caplog.text.count("ZeroDivisionError") == 1


def run_to_the_end(watched, first):
    """The job's last heartbeat. The agent's loop polls launchers like this."""
    job = watched.job(first)

    def is_over():
        watched.node.poll_launchers()
        return not job.living

    watched.until(is_over)
    return watched.heartbeat.parts[0]


@pytest.mark.parametrize(
    ("waits_in", "peer_ends", "first_code", "interrupted"),
    [
        pytest.param("_sigterm_notifier_fn", "os._exit(1)", 0, True, id="peer in the handler"),
        pytest.param("_broadcast_sigterm_tensor", "os._exit(1)", 0, True, id="peer asks about it"),
        pytest.param("on_train_end", "os._exit(1)", 0, False, id="peer raises at the end"),
        pytest.param("_broadcast_sigterm_tensor", "os._exit(1)", 1, False, id="the first raises"),
        pytest.param("_sigterm_notifier_fn", "os.kill(os.getpid(), 9)", 0, False, id="peer killed"),
    ],
)
def test_only_sigterm_to_lightnings_first_rank_excuses_its_peers(
    watched, waits_in, peer_ends, first_code, interrupted
):
    source = LIKE_LIGHTNING.format(waits_in=waits_in, peer_ends=peer_ends, first_code=first_code)
    first = watched.start(source, env=os.environ)
    watched.until(lambda: watched.still_s(first) and watched.node.poll_launchers())
    peer = watched.job(first).ranks[1].process
    print(file=first.stdin, flush=True)
    first.stdout.readline()
    sampled_at = peer.main.sampled_at
    watched.until(lambda: watched.node.poll_launchers() and peer.main.sampled_at > sampled_at)
    print(file=first.stdin, flush=True)
    assert run_to_the_end(watched, first).launcher.interrupted == interrupted


@pytest.mark.heavy
def test_sigterm_to_the_first_rank_of_real_lightning_is_an_interrupt(watched):
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    first = watched.start(REAL_LIGHTNING, env=variables, cwd=watched.folder)
    watched.until(lambda: watched.node.poll_launchers() and len(watched.job(first).ranks) == 2)
    first.send_signal(signal.SIGTERM)
    ended = run_to_the_end(watched, first)
    assert sorted(rank.exit.code for rank in ended.ranks) == [0, 1]
    assert ended.launcher.interrupted
