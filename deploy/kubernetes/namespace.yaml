apiVersion: v1
kind: Namespace
metadata:
  name: nsbox
  labels:
    # The baseline level forbids the unconfined profiles in pod.yaml.
    pod-security.kubernetes.io/enforce: privileged
---
# Only pods labelled nsbox-client may connect, and the servers may connect nowhere.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: nsbox
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - namespaceSelector: {}
          podSelector:
            matchLabels: {nsbox-client: "true"}
      ports:
        - port: 8080
