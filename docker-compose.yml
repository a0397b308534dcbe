# docker compose up [--scale prefill=2 --scale decode=3]. The settings are in .env.example.
name: kvrelay

x-environment: &environment
  KVRELAY_MODEL: ${KVRELAY_MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}
  KVRELAY_HOST: 0.0.0.0
  # The first service to start makes the secret, unless KVRELAY_CLUSTER_SECRET gives one.
  KVRELAY_CLUSTER_SECRET_FILE: /data/run/cluster.secret
  KVRELAY_API_KEY: &api-key ${KVRELAY_API_KEY:-}
  # A web page can point its own DNS name at the published port. So without an API key, only
  # localhost, IP addresses and these names are answered.
  KVRELAY_ALLOWED_HOSTS: proxy,prefill,decode,host.docker.internal,${KVRELAY_ALLOWED_HOSTS:-${KVRELAY_API_KEY:+*}}

x-service: &service
  build:
    context: .
    args:
      TORCH_INDEX_URL: ${TORCH_INDEX_URL:-}
  env_file:
    - path: .env
      required: false
  init: true
  stop_grace_period: 310s # past --drain-timeout
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]
  healthcheck:
    test:
      - CMD
      - python
      - -c
      - >-
        import http.client, os, sys;
        link = http.client.HTTPConnection('127.0.0.1', int(os.environ['KVRELAY_PORT']));
        link.request('GET', '/health');
        sys.exit(link.getresponse().status != 200)
    interval: 10s
    timeout: 5s
    start_period: 15m # the first start downloads the model

x-node: &node
  <<: *service
  environment:
    <<: *environment
    KVRELAY_PORT: 8100
    KVRELAY_PROXY: http://proxy:8000
    KVRELAY_NIXL_DEVICES: ${KVRELAY_NIXL_DEVICES:-private0}
    KVRELAY_DISK_CACHE: ${KVRELAY_DISK_CACHE-/data/kv}
    KVRELAY_REMOTE_CACHE: ${KVRELAY_REMOTE_CACHE-valkey://valkey:6379}
    # It holds the password of the host `valkey`, so no other store is ever sent that.
    KVRELAY_REMOTE_CACHE_NETRC: /data/valkey/netrc
    # It seals both tiers. The first node to start makes it, in a volume that no store mounts.
    KVRELAY_CACHE_KEY_FILE: ${KVRELAY_CACHE_KEY_FILE-/data/run/cache.key}
  volumes:
    - models:/data/models
    - kv:/data/kv
    - run:/data/run
    - valkey:/data/valkey:ro
  # `default` carries HTTP and downloads, and `private` carries KV.
  networks: [default, private]
  sysctls:
    # Linux would otherwise answer for the private address on the default network too.
    net.ipv4.conf.all.arp_ignore: 1
  depends_on:
    valkey:
      condition: service_healthy
  # A node sizes its threads and its cache to these two limits.
  cpus: ${NODE_CPUS:-2}
  mem_limit: ${NODE_MEMORY:-4g}
  # UCX keeps its queues in shared memory, and RDMA locks what NIXL registers.
  shm_size: 1g
  ulimits:
    memlock: -1

services:
  proxy:
    <<: *service
    command: [proxy]
    environment:
      <<: *environment
      KVRELAY_PORT: 8000
      KVRELAY_RESPONSE_STORE: ${KVRELAY_RESPONSE_STORE-unix:///data/responses/valkey.sock}
      KVRELAY_CACHE_KEY_FILE: ${KVRELAY_CACHE_KEY_FILE-/data/run/cache.key}
    ports:
      - ${PUBLISH:-127.0.0.1:8000}:8000
    volumes:
      - models:/data/models
      - run:/data/run
      - responses:/data/responses
    # Services stop in the reverse order, so the proxy drains while the nodes still answer.
    depends_on: [prefill, decode, responses]
    ulimits:
      nofile: 65536

  prefill:
    <<: *node
    command: [prefill]

  decode:
    <<: *node
    command: [decode]

  valkey:
    image: valkey/valkey:8-alpine
    command:
      - sh
      - -ec
      # The first start makes the password, in a file that only the nodes' user can read. Valkey
      # gets it on standard input, since every user of the host can read a command line.
      - |
        if [ ! -s /login/netrc ]; then
          password=$$(od -An -tx1 -N32 /dev/urandom | tr -dc 0-9a-f)
          (umask 077; echo "machine valkey password $$password" >/login/draft)
          chown 10001 /login/draft
          mv /login/draft /login/netrc
        fi
        read -r _ _ _ password </login/netrc
        exec docker-entrypoint.sh valkey-server - <<END
        requirepass $${password:?}
        maxmemory ${VALKEY_MEMORY:-1gb}
        maxmemory-policy allkeys-lru
        save ""
        END
    volumes:
      - valkey:/login
    networks: [private]
    restart: unless-stopped
    healthcheck:
      test:
        - CMD
        - sh
        - -c
        - REDISCLI_AUTH=$$(cut -d ' ' -f 4 /login/netrc) valkey-cli ping | grep -qx PONG
      interval: 2s
      start_period: 30s

  # Stored responses outlive the proxy here. The other Valkey's KV blocks would evict them, and the
  # proxy must stay off that network. This one has none: only the proxy mounts its socket.
  responses:
    image: valkey/valkey:8-alpine
    command:
      - sh
      - -ec
      - |
        chmod 1777 /socket
        exec docker-entrypoint.sh valkey-server - <<END
        port 0
        unixsocket /socket/valkey.sock
        unixsocketperm 777
        maxmemory ${RESPONSES_MEMORY:-256mb}
        maxmemory-policy allkeys-lru
        save ""
        END
    volumes:
      - responses:/socket
    network_mode: none
    restart: unless-stopped
    healthcheck:
      test: [CMD, sh, -c, valkey-cli -s /socket/valkey.sock ping | grep -qx PONG]
      interval: 2s
      start_period: 30s

  # Prometheus publishes no port. Grafana shows its data, on this machine only.
  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/kvrelay/monitoring/prometheus.yml
      - --storage.tsdb.path=/prometheus
    volumes:
      - ./deploy:/etc/kvrelay:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/kvrelay/dashboard.json
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_USERS_VIEWERS_CAN_EDIT: "true"
    volumes:
      - ./deploy/monitoring/grafana:/etc/grafana/provisioning:ro
      - ./deploy/helm/kvrelay/monitoring:/etc/kvrelay:ro
    ports:
      - 127.0.0.1:3000:3000
    depends_on: [prometheus]
    restart: unless-stopped

  bench:
    profiles: [bench]
    build:
      context: .
      args:
        TORCH_INDEX_URL: ${TORCH_INDEX_URL:-}
        EXTRAS: bench
    command: [bench, --base-url, "http://proxy:8000"]
    env_file:
      - path: .env
        required: false
    environment:
      KVRELAY_API_KEY: *api-key
    volumes:
      - models:/data/models
    depends_on:
      proxy:
        condition: service_healthy

networks:
  # Only the nodes and Valkey are on it. Whoever reaches NIXL can read and write a node's memory.
  private:
    internal: true
    driver_opts:
      # `internal` alone leaves the host an address on the bridge, and with it every port.
      # Gateway mode `isolated` does the same as this option, but only from Docker 28 on.
      com.docker.network.bridge.inhibit_ipv4: "true"
      # Docker numbers eth0 and eth1 in no fixed order. With this, the interface is private0.
      com.docker.network.container_iface_prefix: private

volumes:
  models:
  kv:
  run:
  valkey:
  responses:
  prometheus:
