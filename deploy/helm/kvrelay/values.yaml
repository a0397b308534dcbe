model: HuggingFaceTB/SmolLM2-360M-Instruct
# An upgrade to another revision, or to another model under the same name, moves the traffic over
# as the new nodes come up. A rollback moves it back.
revision: ""
servedModelName: "" # the model's id

# Further models behind the same proxies, each with pools of its own. Those start from the values of
# `prefill` and `decode` below, less their options. For example:
#   small:
#     model: HuggingFaceTB/SmolLM2-135M-Instruct
#     revision: main
#     servedModelName: small # the key
#     options: { max-model-len: 2048 }
#     decode: { replicas: 2 }
otherModels: {}

# What stands under `tenants` in the file of --tenants, or else the name of a Secret of yours that
# has the whole file as tenants.yaml. A change to either replaces no pod.
tenants: {}
tenantsSecret: ""

image:
  # Required: where you pushed the image built from the Dockerfile.
  repository: ""
  tag: "" # the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []

# Options for every service, named as on the command line, such as `max-model-len: 4096`.
# The proxy and each pool have `options` of their own, which take precedence. A null is not set.
# Options that shape the KV, such as `kv-cache-dtype: fp8`, go here: all nodes must agree on them.
# For a draft model: { speculative-config: { model: HuggingFaceTB/SmolLM2-135M-Instruct } }
# For traces and JSON logs: { otlp-traces-endpoint: "http://collector:4318", log-format: json }
options: {}

secret:
  # A Secret of yours, in place of the chart's. Its keys become environment variables, and must
  # include KVRELAY_CLUSTER_SECRET. The chart makes those that it lacks of KVRELAY_API_KEY, CACHE_KEY
  # and STORE_PASSWORD. Tools that only render the chart, such as Argo CD, need one with all four.
  existing: ""
  # Any of these that is empty is made at the first install, and kept by upgrades.
  # `helm get notes RELEASE` says how to read the API key, which may also be a list.
  clusterSecret: ""
  apiKey: ""
  # It seals the disk and remote tiers and the stored responses. At least 32 random characters.
  cacheKey: ""

  hfToken: ""
  # The remote tier's URL, which may hold a password.
  remoteCache: ""
  # The URL of a Valkey or Redis of yours for stored responses, in place of the chart's.
  responseStore: ""

# One Valkey pod, in which the proxies share stored responses. It keeps them sealed, and in memory
# only. Turn it off if `secret.existing` has KVRELAY_RESPONSE_STORE.
responseStore:
  enabled: true
  image: valkey/valkey:8-alpine
  maxMemory: 512mb
  resources:
    requests: { cpu: 100m, memory: 256Mi }
    limits: { memory: 1Gi }

# Names of PersistentVolumeClaims that all pods can mount at once. Without `models`, each pod
# downloads the model for itself; without `kv` there is no disk tier.
claims:
  models: ""
  kv: ""

proxy:
  replicas: 2
  # The latency targets go here, in milliseconds. The defaults are:
  # { disaggregate: auto, ttft-target: 2000, itl-target: 100, auto-switch: true }
  options: {}
  # How long running requests get to finish when a proxy is stopped.
  drainSeconds: 300
  resources:
    requests: { cpu: "1", memory: 512Mi }
    limits: { memory: 2Gi }
  service: { type: ClusterIP, port: 8000 }
  # A Secret of type kubernetes.io/tls, with which clients are served over HTTPS.
  tlsSecret: ""
  maxUnavailable: 1
  nodeSelector: {}
  tolerations: []

# A pod starts in the role of its pool, and then switches as the load demands.
prefill:
  replicas: 1
  options: {}
  # A node sizes its threads and its cache to these limits.
  resources:
    limits: { cpu: "4", memory: 8Gi }
  gpus: 0
  # The pods of one node, each with the resources above. More than 1 makes the pool a
  # LeaderWorkerSet, whose controller the cluster must have.
  hosts: 1
  # An upgrade needs room for one more node. Without that room, swap the two numbers: the other
  # pool then serves alone for a while.
  rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  maxUnavailable: 1
  nodeSelector: {}
  tolerations: []
  # Follows the proxies' kvrelay_wanted_nodes, which the cluster must serve as an external metric.
  # docs/deployment.md has the rule for prometheus-adapter.
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 8
    # Set either to scale on an average of the pods' own metric instead. The other then defaults
    # to kvrelay_queued_tokens or 4096. Give the proxy `auto-switch: false` with this.
    metric: ""
    target: ""

decode:
  replicas: 1
  options: {}
  resources:
    limits: { cpu: "4", memory: 8Gi }
  gpus: 0
  hosts: 1
  rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  maxUnavailable: 1
  nodeSelector: {}
  tolerations: []
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 8
    # As for prefill, with the defaults kvrelay_running and 32.
    metric: ""
    target: ""

gpuResource: nvidia.com/gpu
sharedMemory: 1Gi
# How long a node may take to download and load the model, and to hand its streams over. The last
# node of a version has to finish them.
nodeStartSeconds: 1800
nodeDrainSeconds: 300

rdma:
  # The resource that your device plugin offers, such as rdma/hca. Empty: NIXL carries KV over TCP,
  # unencrypted, and only `networkPolicy` guards it. `options: {nixl-devices: none}` encrypts it.
  resource: ""
  # For the nodes' pods, such as k8s.v1.cni.cncf.io/networks.
  annotations: {}
  # Refuse a fall-back to the encrypted link.
  required: true

monitoring:
  # These two need the Prometheus Operator. The rules cover every release, so one release is enough.
  podMonitor: false
  rules: false
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard: false
  # Labels by which your Prometheus selects them, such as `release: kube-prometheus-stack`.
  labels: {}

networkPolicy:
  enabled: true
  # NetworkPolicy peers that may call the proxy. Empty: anyone.
  clients: []
  # Peers that may scrape /metrics, on the proxies and the nodes.
  scrapers:
    - namespaceSelector:
        matchLabels: { kubernetes.io/metadata.name: monitoring }
