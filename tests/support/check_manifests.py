"""Validates manifests. Runs in the `schemas` environment of tests/launchers/setup.sh."""

import sys
from pathlib import Path

import kubernetes_validate
import yaml
from kubeflow.training import models
from kubeflow_trainer_api.models import TrainerV1alpha1TrainJob

VERSIONS = ("1.30", "1.37")


def check_fields(value, kind):
    """Kubeflow ships its schema as classes, which list their fields and the types of those."""
    if kind.startswith("dict"):
        for member in value.values():
            check_fields(member, kind.partition(", ")[2][:-1])
    elif kind == "V1PodTemplateSpec":
        check({"apiVersion": "v1", "kind": "PodTemplate", "metadata": {}, "template": value})
    elif kind.startswith("KubeflowOrg"):
        model = getattr(models, kind)
        kinds = {name: model.openapi_types[field] for field, name in model.attribute_map.items()}
        for name, member in value.items():
            check_fields(member, kinds[name])
    elif type(value).__name__ != {"V1ObjectMeta": "dict"}.get(kind, kind):
        raise TypeError(f"{value!r} is no {kind}")


def check(resource):
    if resource["kind"] == "PyTorchJob":
        check_fields(resource, "KubeflowOrgV1PyTorchJob")
    elif resource["kind"] == "TrainJob":  # Its classes check types, and drop unknown fields.
        if (known := TrainerV1alpha1TrainJob.from_dict(resource).to_dict()) != resource:
            raise ValueError(f"of {resource}, the schema knows only {known}")
    elif resource["kind"] == "RayJob":  # KubeRay ships no schema for Python.
        cluster = resource["spec"]["rayClusterSpec"]
        for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
            check_fields(group["template"], "V1PodTemplateSpec")
    else:
        for version in VERSIONS:
            kubernetes_validate.validate(resource, version, strict=True)


if __name__ == "__main__":
    for resource in yaml.safe_load_all(Path(sys.argv[1]).read_text()):
        check(resource)
        print(resource["kind"])
