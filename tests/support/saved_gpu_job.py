"""The logs and Flight Recorder dumps of benchmarks/post_mortem/gpu_job.py.

capture_gpu_job.py made them with torch's real CUDA builds. The GPU and the NCCL library under
those were fakes.
"""

import tarfile

from support.paths import DATA

LEGACY, HOOK = "2.14.1", "2.16.0"
"""The releases: ProcessGroupNCCL records its own calls, and a hook records those of its rewrite."""


def archive_of(release, name):
    return DATA / f"recorder/torch_{release}/{name}.tar.xz"


def files_of(release, name):
    with tarfile.open(archive_of(release, name)) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


def log_of(release, name):
    return files_of(release, name)["job.log"].decode()


def dumps_in(release, name):
    return {file: data for file, data in files_of(release, name).items() if file != "job.log"}
