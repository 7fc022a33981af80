# A long-lived sandbox lives in one pod, which has a name of its own, such as
# sandboxes-0.sandboxes.nsbox.svc. Nothing scales these: that would end sandboxes.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: sandboxes
spec:
  serviceName: sandboxes
  replicas: 2
  podManagementPolicy: Parallel
  updateStrategy: {type: OnDelete}
  selector:
    matchLabels: {app: nsbox-sandboxes}
  template:
    metadata:
      labels: {app: nsbox-sandboxes}
    spec:
      containers:
        - name: nsbox
          env:
            - name: POD
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - {name: SERVICE, value: $(POD).sandboxes}
---
apiVersion: v1
kind: Service
metadata:
  name: sandboxes
spec:
  clusterIP: None
  selector: {app: nsbox-sandboxes}
  ports:
    - {name: http, port: 8080, targetPort: http}
