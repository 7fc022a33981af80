# See docs/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: nsbox
resources: [namespace.yaml, runs.yaml, sandboxes.yaml]
patches:
  - path: pod.yaml
    target: {group: apps}
configMapGenerator:
  - name: nsbox
    files: [nsbox.yaml]
images:
  - name: nsbox
    newName: registry.example.org/nsbox # where you pushed deploy/Dockerfile's image
    newTag: "0.1.0"
