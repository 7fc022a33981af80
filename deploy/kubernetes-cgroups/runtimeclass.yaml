apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: writable-cgroups
handler: writable-cgroups
