apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: hangwatch
resources:
  - namespace.yaml
  - coordinator.yaml
  - agent.yaml
images:
  - name: hangwatch
    newName: registry.example.com/hangwatch # Where you pushed the image of deploy/Dockerfile.
    newTag: 0.2.0
# No token is shipped. Make this file first: openssl rand -hex 32 > token
secretGenerator:
  - name: hangwatch-token
    files: [token]
    options:
      disableNameSuffixHash: true
