"""A job that fails gets one death, of the right rank. A finish or a cancel gets none."""

import pytest

from support.generated_endings import KINDS, generate, published


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
def test_a_job_gets_a_death_if_and_only_if_it_failed(kind):
    for seed in range(40):
        ending = generate(kind, seed)
        events = published(ending)
        opened = [document["kind"] for change, document in events if change == "opened"]
        assert opened == ([] if ending.culprits is None else ["death"]), seed
        for _, document in events:
            blamed = {culprit["rank"] for culprit in document["culprits"]}
            assert blamed <= ending.culprits and bool(blamed) == bool(ending.culprits), seed
