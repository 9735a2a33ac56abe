# Put mqwarden.toml in this directory. `docker compose logs` shows the sign-in link.
services:
  mqwarden:
    build: { context: ../.., dockerfile: packaging/docker/Dockerfile }
    image: mqwarden
    restart: unless-stopped
    # 9471 serves /metrics without a token. Forward a proxy only to 9470, and list the proxy in `trusted_proxies`.
    ports: ["127.0.0.1:9470:9470", "127.0.0.1:9471:9471"]
    environment:
      MQWARDEN_CONFIG: /etc/mqwarden/mqwarden.toml
      MQWARDEN_METRICS_LISTEN: 0.0.0.0:9471
      MQWARDEN_STORE: sqlite:///var/lib/mqwarden/mqwarden.db
      DINGTALK_URL:
      DINGTALK_SECRET:
    volumes:
      - ./mqwarden.toml:/etc/mqwarden/mqwarden.toml:ro
      - state:/var/lib/mqwarden
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 40s
volumes:
  state:
