# A prefiller and a decoder. Pods on one node share a host tier. Put your router in front of both services.
# Build the image from the Dockerfile beside this file, push it, and put its name in place of vllm-kvrelay.
# For RDMA, add your cluster's RDMA resource to each container's limits, and the capability IPC_LOCK.
# Without those, handoffs between nodes go over TCP.
# Then create the shared secret:
#   kubectl create secret generic kvrelay --from-literal secret="$(head -c 32 /dev/urandom | base64)"
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: prefiller}
spec:
  selector:
    matchLabels: {app: kvrelay, role: prefiller}
  template:
    metadata:
      labels: {app: kvrelay, role: prefiller}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      containers:
        - name: vllm
          image: vllm-kvrelay
          imagePullPolicy: IfNotPresent
          args:
            - Qwen/Qwen3-8B
            - --tensor-parallel-size=2
            - --kv-transfer-config
            - >-
              {"kv_connector_module_path": "kvrelay.vllm", "kv_connector": "MultiConnector",
              "kv_role": "kv_producer", "kv_load_failure_policy": "recompute",
              "kv_connector_extra_config": {"connectors": [
              {"kv_connector": "StoreConnector", "kv_role": "kv_both", "kv_connector_extra_config":
              {"url": "shm://kv?mount=/host-tier", "max_bytes": 64e9, "offload_prompt_only": false}},
              {"kv_connector": "NixlConnector", "kv_role": "kv_producer", "kv_connector_extra_config":
              {"port": 5600, "first_rank_port": 5601}}]}}
          env:
            - name: VLLM_NIXL_SIDE_CHANNEL_HOST
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: KVRELAY_SHARED_SECRET
              valueFrom:
                secretKeyRef: {name: kvrelay, key: secret}
          ports:
            - {name: http, containerPort: 8000}
            - {name: handoff, containerPort: 5600}
            - {name: rank-0, containerPort: 5601}
            - {name: rank-1, containerPort: 5602}
          readinessProbe:
            httpGet: {path: /health, port: http}
          resources:
            # The host tier counts against the memory of the pod that creates it.
            limits: {nvidia.com/gpu: 2, memory: 128Gi}
          volumeMounts:
            - {name: host-tier, mountPath: /host-tier}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: host-tier
          hostPath: {path: /dev/shm/kvrelay, type: DirectoryOrCreate}
        - name: shm
          emptyDir: {medium: Memory}
---
apiVersion: v1
kind: Service
metadata: {name: prefiller}
spec:
  selector: {app: kvrelay, role: prefiller}
  ports:
    - {name: http, port: 8000}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: decoder}
spec:
  selector:
    matchLabels: {app: kvrelay, role: decoder}
  template:
    metadata:
      labels: {app: kvrelay, role: decoder}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      containers:
        - name: vllm
          image: vllm-kvrelay
          imagePullPolicy: IfNotPresent
          args:
            - Qwen/Qwen3-8B
            - --tensor-parallel-size=1
            - --kv-transfer-config
            - >-
              {"kv_connector_module_path": "kvrelay.vllm", "kv_connector": "MultiConnector",
              "kv_role": "kv_consumer", "kv_load_failure_policy": "recompute",
              "kv_connector_extra_config": {"connectors": [
              {"kv_connector": "StoreConnector", "kv_role": "kv_both", "kv_connector_extra_config":
              {"url": "shm://kv?mount=/host-tier", "max_bytes": 64e9, "offload_prompt_only": false}},
              {"kv_connector": "NixlConnector", "kv_role": "kv_consumer", "kv_connector_extra_config":
              {"port": 5600, "first_rank_port": 5601}}]}}
          env:
            - name: VLLM_NIXL_SIDE_CHANNEL_HOST
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: KVRELAY_SHARED_SECRET
              valueFrom:
                secretKeyRef: {name: kvrelay, key: secret}
          ports:
            - {name: http, containerPort: 8000}
            - {name: handoff, containerPort: 5600}
          readinessProbe:
            httpGet: {path: /health, port: http}
          resources:
            # The host tier counts against the memory of the pod that creates it.
            limits: {nvidia.com/gpu: 1, memory: 128Gi}
          volumeMounts:
            - {name: host-tier, mountPath: /host-tier}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: host-tier
          hostPath: {path: /dev/shm/kvrelay, type: DirectoryOrCreate}
        - name: shm
          emptyDir: {medium: Memory}
---
apiVersion: v1
kind: Service
metadata: {name: decoder}
spec:
  selector: {app: kvrelay, role: decoder}
  ports:
    - {name: http, port: 8000}
---
# A handoff is not encrypted, and NIXL chooses further ports. So only the engines may reach more than HTTP.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: kvrelay}
spec:
  podSelector:
    matchLabels: {app: kvrelay}
  ingress:
    - ports:
        - port: 8000
    - from:
        - podSelector:
            matchLabels: {app: kvrelay}
