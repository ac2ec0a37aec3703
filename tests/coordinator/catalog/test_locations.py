"""Whose code a file is."""

import pytest

from hangwatch_coordinator.catalog.frames import make_frame
from hangwatch_coordinator.diagnosis.diagnose import diagnose
from hangwatch_coordinator.export.incident import incident_document
from hangwatch_coordinator.incidents.evidence_file import SavedEvidence, decode, encode
from hangwatch_coordinator.model.thresholds import Thresholds
from hangwatch_coordinator.render.tree import stack_of
from hangwatch_proto.frames.locations import locate
from support.evidence import BACKWARD, GUARDED, NOW, job, judge, own, rank, stack


@pytest.mark.parametrize(
    ("file", "package_path", "installed", "package"),
    [
        ("/home/j.song/train.py", "", False, ""),
        ("/data/x.so.d/train.py", "", False, ""),
        ("/home/me/my.solver.py", "", False, ""),
        ("/usr/lib/libnccl.so.2", "", False, "native code"),
        ("/env/lib/python3.11/site-packages/torch/_tensor.py", "", False, "torch"),
        ("/deps/transformers/trainer.py", "transformers/trainer.py", True, "transformers"),
        ("/deps/datasets/load.py", "datasets/load.py", True, "datasets"),
        ("/deps/unheard_of/core.py", "unheard_of/core.py", True, "unheard_of"),
        ("/fork/transformers/trainer.py", "transformers/trainer.py", False, "transformers"),
        ("/git/transformers/src/transformers/trainer.py", "", False, "transformers"),
        ("/git/transformers/examples/run_glue.py", "", False, ""),
        ("/home/me/transformers/trainer.py", "", False, ""),
        ("/project/datasets/coco.py", "datasets/coco.py", False, ""),
        ("/project/mymodel/layers.py", "mymodel/layers.py", False, ""),
    ],
)
def test_a_file_is_put_down_to_its_package(file, package_path, installed, package):
    assert locate(file, package_path, installed).package == package


def test_a_library_in_a_folder_of_its_own_is_not_blamed_live_in_the_report_or_in_a_replay():
    trainer = make_frame("/deps/hub/fit.py", 9, "fit", package_path="hub/fit.py", installed=True)
    where = stack(GUARDED.frames[0], trainer, own(24, "trainer.fit()"))
    diagnosis = judge(job(rank(BACKWARD), rank(BACKWARD), rank(where)))
    document = incident_document(diagnosis, diagnosis.fault, incident_id="id", opened_at="")
    replayed = diagnose(*decode(b"".join(encode(SavedEvidence(diagnosis.job, Thresholds(), NOW)))))
    assert document["culprits"][0]["line"] == 24
    assert stack_of(document["groups"][0]["frames"]).user_frame.line == 24
    assert replayed.fault.culprits[0].frame.line == 24
