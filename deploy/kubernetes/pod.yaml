# What the pods of runs.yaml and sandboxes.yaml have in common.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      hostUsers: false # which an unmasked /proc requires
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      containers:
        - name: nsbox
          image: nsbox
          args:
            - serve
            - --listen=0.0.0.0:8080
            - --file=/etc/nsbox/nsbox.yaml
            - --allow-host=$(SERVICE)
            - --allow-host=$(SERVICE).$(NAMESPACE)
            - --allow-host=$(SERVICE).$(NAMESPACE).svc
            - --allow-host=$(SERVICE).$(NAMESPACE).svc.cluster.local
            - --drain-delay=5s
            - --drain-timeout=45s
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
            - name: NSBOX_TOKEN
              valueFrom:
                secretKeyRef: {name: nsbox, key: token}
          ports:
            - {name: http, containerPort: 8080}
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {cpu: "2", memory: 4Gi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 10001
            runAsGroup: 10001
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            # Without any one of these, no sandbox can be made.
            seccompProfile: {type: Unconfined}
            appArmorProfile: {type: Unconfined}
            procMount: Unmasked
          volumeMounts:
            - {name: config, mountPath: /etc/nsbox, readOnly: true}
            - {name: state, mountPath: /var/lib/nsbox}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: config
          configMap: {name: nsbox}
        - name: state
          emptyDir: {sizeLimit: 10Gi}
        - name: tmp
          emptyDir: {sizeLimit: 1Gi}
