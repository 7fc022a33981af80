# The same, on nodes that give a container a writable cgroup, so that each
# sandbox has limits of its own. See docs/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: nsbox
resources: [../kubernetes, runtimeclass.yaml]
patches:
  - target: {group: apps}
    patch: |-
      - {op: add, path: /spec/template/spec/runtimeClassName, value: writable-cgroups}
configMapGenerator:
  - name: nsbox
    behavior: replace
    files: [nsbox.yaml]
